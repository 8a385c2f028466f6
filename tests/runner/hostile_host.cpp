// Runs the runner on damaged plans and extreme arguments, for the sanitizers to watch.
//
// usage: hostile_host CALL_PLAN LAUNCH_PLAN GUARD_PLAN ROUNDS. Prints how many calls launched.

#include <iostream>
#include <random>

#include "artifact_loader/op.hpp"

using namespace artifact_loader;

namespace {

std::mt19937_64 generator(1);
constexpr int64_t kEdges[] = {0,  1,   -1,  2,     3,       5,         8,         16,   63,
                              64, 127, 257, 32764, 1 << 20, 1LL << 31, 1LL << 40, kMax, kMin};

bool one_in(int odds) { return generator() % odds == 0; }
int64_t edge() { return kEdges[generator() % std::size(kEdges)]; }

// It reads every byte that a driver would.
struct Reader final : Backend, Host {
  size_t launched = 0;
  volatile unsigned char checksum = 0;

  int device_count() override { return 1; }
  int current_device() override { return 0; }
  DeviceInfo describe(int) override { return {"sm_90", 13000, 132}; }
  Context enter(int) override { return {1, -1}; }
  void leave(const Context&) noexcept override {}
  Function prepare(void* handle, const std::string&, int) override {
    return {handle, 1024, 1 << 16, std::nullopt};
  }
  void launch(const Launch& launch, Stream) override {
    const std::vector<size_t>& declared =
        op->param_sizes(reinterpret_cast<size_t>(launch.function));
    for (size_t at = 0; at < declared.size(); ++at) {
      for (size_t byte = 0; byte < declared[at]; ++byte) {
        checksum = static_cast<unsigned char*>(launch.params[at])[byte];
      }
    }
    ++launched;
  }
  void zero(const Fill&, Stream) override {}
  void encode(const TensorMap&, const std::string&, void* out) override {
    std::memset(out, 1, 128);
  }
  void wait() override {}
  void* allocate(size_t) override { return nullptr; }
  void release(void*) override {}
  void copy(void*, const void*, size_t) override {}

  std::vector<void*> load(int) override { return {nullptr, reinterpret_cast<void*>(1)}; }
  void* allocate_output(size_t, const Dtype&, int, const int64_t*) override { return address(); }
  void* allocate_workspace(int64_t) override { return address(); }

  static void* address() { return reinterpret_cast<void*>(one_in(50) ? edge() : 0x10000); }

  const Op* op = nullptr;
};

std::string damaged(std::string plan) {
  const size_t at = plan.rfind(' ', generator() % plan.size()) + 1;
  if (one_in(30)) return plan.substr(0, at);
  const int64_t number = one_in(2) ? edge() : generator() % 120;
  return plan.replace(at, plan.find_first_of(" :", at) - at, std::to_string(number));
}

void set_arguments(Call& call, bool extreme) {
  const Signature& signature = call.signature();
  for (size_t at = 0; at < signature.tensors.size(); ++at) {
    if (at >= 2 && !(extreme && one_in(5))) continue;
    int64_t shape[kMaxRank + 2], strides[kMaxRank + 2];
    std::fill(std::begin(shape), std::end(shape), 64);
    for (int axis = 0; axis < kMaxRank + 2; ++axis) {
      strides[axis] = axis < 4 && !one_in(4) ? int64_t{1} << 6 * (3 - axis) : edge();
      if (extreme && one_in(8)) shape[axis] = edge();
    }
    const int rank = extreme && one_in(4) ? generator() % (kMaxRank + 3) - 1 : 4;
    const Dtype* dtype =
        extreme && one_in(9) ? &kDtypes[generator() % std::size(kDtypes)] : kDtypes;
    call.set_tensor(
        at, {Reader::address(), dtype, rank, shape, extreme && one_in(2) ? strides : nullptr});
  }
  for (const Variable& variable : signature.variables) {
    if (extreme && one_in(12)) call.set_integer(variable, edge());
  }
}

}  // namespace

int main(int, char** arguments) {
  Reader reader;
  size_t refused = 0;
  for (int round = std::stoi(arguments[4]); round > 0; --round) try {
      std::string plans[] = {arguments[1], arguments[2], arguments[3]};
      for (int left = generator() % 3; left > 0; --left) {
        std::string& plan = plans[generator() % 5 / 2];
        if (!plan.empty()) plan = damaged(plan);
      }
      Op op(plans[0], plans[1]);
      const Guards guards(op.signature(), plans[2]);
      reader.op = &op;
      for (int calls = 0; calls < 6; ++calls) try {
          Call call(op.signature());
          set_arguments(call, calls > 0);
          op.run(call, DeviceScope(reader, 0), nullptr, reader);
          std::vector<int64_t> words(guards.word_count());
          guards.evaluate(call.slots(), words.data());
        } catch (const Error&) {
          ++refused;
        }
    } catch (const Error&) {
      ++refused;
    }
  std::cout << reader.launched << " " << refused << "\n";
}
