// A back end that notes what a call would launch, and touches no GPU.
#pragma once

#include <vector>

#include "artifact_loader/op.hpp"
#include "python.hpp"

namespace artifact_loader::python {

// No real memory lies at or above this, which stands for what the call would allocate.
constexpr uintptr_t kRehearsedAddress = uintptr_t{1} << 63;

class Rehearsal final : public Backend, public Host {
 public:
  // For each kernel, this holds the threads and the dynamic shared bytes that it may have.
  using Limits = std::vector<std::pair<int, int>>;

  Rehearsal(Backend& real, const Op& op, Limits limits)
      : real_(real), op_(op), limits_(std::move(limits)) {}

  int device_count() override { return real_.device_count(); }
  int current_device() override { return real_.current_device(); }
  DeviceInfo describe(int device) override { return real_.describe(device); }
  bool has_clusters() const override { return real_.has_clusters(); }
  Context enter(int) override { return {~uint64_t{0}, -1}; }
  void leave(const Context&) noexcept override {}
  void zero(const Fill&, Stream) override {}
  void wait() override {}
  void* allocate(size_t) override { return reinterpret_cast<void*>(kRehearsedAddress); }
  void release(void*) override {}
  void copy(void*, const void*, size_t) override {}
  void* allocate_output(size_t, const Dtype&, int, const int64_t*) override { return allocate(0); }
  void* allocate_workspace(int64_t) override { return allocate(0); }

  // A function's handle is its kernel's place in the entry.
  std::vector<void*> load(int) override {
    std::vector<void*> handles;
    for (size_t at = 0; at < limits_.size(); ++at) handles.push_back(reinterpret_cast<void*>(at));
    return handles;
  }

  Function prepare(void* handle, const std::string&, int) override {
    const auto [threads, shared_bytes] = limits_[reinterpret_cast<size_t>(handle)];
    return {handle, threads, shared_bytes, std::nullopt};
  }

  void launch(const Launch& launch, Stream) override {
    const auto kernel = reinterpret_cast<size_t>(launch.function);
    const auto three = [](const Dim3& size) { return nb::make_tuple(size[0], size[1], size[2]); };
    nb::list params;
    void** param = launch.params;
    for (size_t size : op_.param_sizes(kernel)) params.append(nb::bytes(*param++, size));
    launches.append(nb::make_tuple(kernel, three(launch.grid), three(launch.block),
                                   three(launch.cluster), launch.shared_bytes, params));
  }

  // It writes the map's number where the map would be.
  void encode(const TensorMap& map, const std::string&, void* out) override {
    const auto outermost_first = [&](const auto* sizes) {
      nb::list list;
      for (int axis = map.rank; axis-- > 0;) list.append(sizes[axis]);
      return list;
    };
    nb::dict sizes;
    sizes["shape"] = outermost_first(map.shape);
    sizes["stride_bytes"] = outermost_first(map.stride_bytes);
    sizes["box"] = outermost_first(map.box);
    maps.append(sizes);
    const uint64_t words[kTensorMapBytes / 8] = {maps.size()};
    std::memcpy(out, words, sizeof words);
  }

  nb::list launches, maps;

 private:
  Backend& real_;
  const Op& op_;
  Limits limits_;
};

}  // namespace artifact_loader::python
