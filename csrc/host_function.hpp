// Calls a function of a host module. The structures are those of TVM-FFI 0.1's C ABI.
#pragma once

#include <array>
#include <cstring>

#include "arguments.hpp"
#include "artifact_loader/op.hpp"

namespace artifact_loader::python {

class HostFunction {
 public:
  // These are the function, TVMFFIEnvSetStream, TVMFFIEnvSetDLPackManagedTensorAllocator,
  // TVMFFIErrorMoveFromRaised and TVMFFIObjectDecRef.
  using Addresses = std::array<uintptr_t, 5>;
  // For each argument, this holds its kind and, for a pointer, its place among the call's tensors
  // and workspaces. A null pointer's place is -1.
  using Params = std::vector<std::pair<std::string, int>>;

  HostFunction(std::string name, const Addresses& addresses, const Params& params)
      : name_(std::move(name)),
        function_(reinterpret_cast<decltype(function_)>(addresses[0])),
        set_stream_(reinterpret_cast<decltype(set_stream_)>(addresses[1])),
        set_allocator_(reinterpret_cast<decltype(set_allocator_)>(addresses[2])),
        take_error_(reinterpret_cast<decltype(take_error_)>(addresses[3])),
        release_(reinterpret_cast<decltype(release_)>(addresses[4])) {
    for (const auto& [kind, memory] : params) {
      const Type type = kind == "pointer" ? (memory < 0 ? kNone : kTensor)
                        : kind == "bool"  ? kBool
                        : kind[0] == 'f'  ? kFloat
                                          : kInt;
      const int bits = type == kInt || type == kFloat ? std::stoi(kind.substr(1)) : 8;
      params_.push_back({type, memory, bits, kind[0] == 'i'});
    }
  }

  void call(Op& op, Arguments& arguments, const DeviceScope& scope) {
    if (scope.device != device_) {
      sm_count_ = scope.backend.describe(scope.device).sm_count;
      device_ = scope.device;
    }
    const auto run = [&](void** packed, const Memory* memories) {
      Scratch<Any, 32> values(params_.size());
      Scratch<View, 16> views(params_.size());
      for (size_t at = 0; at < params_.size(); ++at) {
        const Param& param = params_[at];
        Any& value = values[at] = {};
        if (param.type == kTensor && memories[param.memory].dtype) {
          views[at].show(arguments, param.memory, memories[param.memory]);
          value = {kTensor, 0, reinterpret_cast<int64_t>(&views[at].tensor)};
        } else if (param.type != kTensor && param.type != kNone) {
          value = {param.type, 0, param.widened(packed[at])};
        }
      }
      invoke(values.data(), arguments);
    };
    op.call_on_host(arguments.call, scope, arguments.stream, arguments, sm_count_, run);
  }

 private:
  enum Type : int32_t { kNone = 0, kInt = 1, kBool = 2, kFloat = 3, kTensor = 7, kObjects = 64 };

  struct Any {
    int32_t type, padding;
    int64_t bits;
  };

  struct ErrorObject {
    uint64_t header[3];
    const char* kind;
    size_t kind_size;
    const char* message;
    size_t message_size;
  };

  struct Param {
    Type type;
    int memory, bits;
    bool is_signed;

    // TVM-FFI has only 64-bit numbers.
    int64_t widened(const void* packed) const {
      if (type == kFloat && bits == 32) {
        float real;
        std::memcpy(&real, packed, sizeof real);
        return Value::of_real(real).bits;
      }
      uint64_t word = 0;
      std::memcpy(&word, packed, bits / 8);
      return is_signed ? static_cast<int64_t>(word << (64 - bits)) >> (64 - bits) : word;
    }
  };

  // A tensor as the signature declares it, with its folded dimensions as one. A workspace is bytes.
  struct View {
    dlpack::Tensor tensor;
    int64_t shape[kMaxDeclaredRank], strides[kMaxDeclaredRank];

    void show(const Arguments& arguments, size_t index, const Memory& memory) {
      const Call& call = arguments.call;
      const auto& tensors = call.signature().tensors;
      const bool is_workspace = index >= tensors.size();
      const int rank = is_workspace ? 1 : tensors[index].shape.size();
      int64_t contiguous = 1;
      for (int axis = rank - 1; axis >= 0; --axis) {
        shape[axis] = is_workspace ? memory.bytes : call.tensor(index).folded_shape[axis];
        strides[axis] = is_workspace ? 1 : call.slots()[tensors[index].shape[axis].stride].bits;
        // The runner has 0 for a stride that is never stepped, which libraries would refuse.
        if (shape[axis] == 1 || memory.bytes == 0) strides[axis] = contiguous;
        __builtin_mul_overflow(std::max<int64_t>(shape[axis], 1), strides[axis], &contiguous);
      }
      void* data = reinterpret_cast<void*>(memory.address);
      tensor = {data, arguments.device, rank, dtype_to_dlpack(*memory.dtype), shape, strides, 0};
    }
  };

  void invoke(const Any* values, const Arguments& arguments) const {
    const auto [device_type, device] = arguments.device;
    void *old_stream = nullptr, *old_allocator = nullptr;
    Any result{};
    set_stream_(device_type, device, arguments.stream, &old_stream);
    set_allocator_(arguments.allocator(), 0, &old_allocator);
    const int status = function_(nullptr, values, params_.size(), &result);
    set_allocator_(old_allocator, 0, nullptr);
    set_stream_(device_type, device, old_stream, nullptr);
    if (status == 0) {
      if (result.type >= kObjects) release_(reinterpret_cast<void*>(result.bits));
      return;
    }
    ErrorObject* error = nullptr;
    take_error_(&error);
    if (!error) fail(name_, " failed with status ", status);
    const std::string kind(error->kind, error->kind_size);
    const std::string message(error->message, error->message_size);
    release_(error);
    fail(name_, " raised ", kind, ": ", message);
  }

  std::string name_;
  int (*function_)(void*, const Any*, int32_t, Any*);
  int (*set_stream_)(int32_t, int32_t, void*, void**);
  int (*set_allocator_)(void*, int, void**);
  void (*take_error_)(ErrorObject**);
  int (*release_)(void*);
  std::vector<Param> params_;
  int device_ = -1, sm_count_ = 0;  // The GIL guards these.
};

}  // namespace artifact_loader::python
