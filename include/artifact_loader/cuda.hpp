// The CUDA back end. It needs cuda.h to compile, and links against nothing of CUDA's.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <unordered_map>

#include "artifact_loader/backend.hpp"
#include "artifact_loader/cuda_driver.hpp"
#include "artifact_loader/cuda_graph.hpp"
#include "artifact_loader/early_release.hpp"

namespace artifact_loader {

// A device's number is its CUdevice, as in the CUDA runtime.
class Cuda final : public Backend {
 public:
  static Cuda& get() {
    return start([] { return new Cuda; });
  }

  // A loader says what it found in a function's code. Any other function is launched plainly.
  void note_code(void* function, const EarlyReleases& releases, const std::string& symbol) {
    const std::lock_guard lock(mutex_);
    suits_graphs_[function] = !releases.possible_in(symbol);
  }

  int device_count() override {
    int count = 0;
    driver_.check(driver_.device_count(&count), "count the NVIDIA GPUs");
    return count;
  }

  int current_device() override {
    CUdevice device = 0;
    return driver_.context_device(&device) == CUDA_SUCCESS ? device : 0;
  }

  DeviceInfo describe(int device) override {
    return {"sm_" +
                std::to_string(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)) +
                std::to_string(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)),
            driver_version(), attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device)};
  }

  // The thread's own context serves if it is on this device; otherwise the device's primary one.
  Context enter(int device) override {
    unsigned long long id = 0;
    if (driver_.context_id(nullptr, &id) == CUDA_SUCCESS && is_on(id, device)) return {id, -1};
    CUcontext context = primary(device);
    driver_.check(driver_.context_id(context, &id), "use GPU ", device);
    driver_.check(driver_.push_context(context), "use GPU ", device);
    return {id, 0};
  }

  void leave(const Context&) noexcept override {
    CUcontext popped;
    driver_.pop_context(&popped);
  }

  Function prepare(void* handle, const std::string& symbol, int device) override {
    const auto function = static_cast<CUfunction>(handle);
    const auto get = [&](CUfunction_attribute which) {
      int value = 0;
      driver_.check(driver_.function_attribute(&value, which, function), "inspect ", symbol);
      return value;
    };
    const auto set = [&](CUfunction_attribute which, int value) {
      driver_.check(driver_.set_function_attribute(function, which, value), "set up ", symbol);
    };
    RelaxedCapture relaxed(driver_);
    const int fixed = get(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
    int limit = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
    set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, limit - fixed);
#if CUDA_VERSION < 13040
    constexpr auto CU_DEVICE_ATTRIBUTE_MAX_OVERSIZED_SHARED_MEMORY_PER_BLOCK =
        CUdevice_attribute(150);
    constexpr auto CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE = CUfunction_attribute(17);
    constexpr int CU_SHARED_MEMORY_MODE_ALLOW_OVERSIZED_SHARED_MEMORY = 3;
#endif
    // sm_107 has more, at the cost of most of its L1 cache for a launch that needs it.
    if (int oversized = 0;
        driver_version() >= 13040 &&
        !driver_.device_attribute(
            &oversized, CU_DEVICE_ATTRIBUTE_MAX_OVERSIZED_SHARED_MEMORY_PER_BLOCK, device) &&
        oversized > limit) {
      set(CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE,
          CU_SHARED_MEMORY_MODE_ALLOW_OVERSIZED_SHARED_MEMORY);
      limit = oversized;
    }
    if (attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, device)) {
      set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    }
    std::vector<size_t> sizes;
    size_t offset = 0, size = 0;
    CUresult result;
    while (!(result = driver_.param_info(function, sizes.size(), &offset, &size))) {
      sizes.push_back(size);
    }
    // That error is the only word of where the parameters end.
    if (result != CUDA_ERROR_INVALID_VALUE) driver_.check(result, "inspect ", symbol);
    const int threads = get(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    const std::lock_guard lock(mutex_);
    return {handle, threads, limit - fixed, std::move(sizes), suits_graphs_[handle]};
  }

  void launch(const Launch& launch, Stream stream) override {
    CUlaunchAttribute attributes[3];
    CUlaunchConfig config{};
    set_geometry(config, launch);
    config.hStream = static_cast<CUstream>(stream);
    config.attrs = attributes;
    const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
      attributes[config.numAttrs].id = id;
      return attributes[config.numAttrs++].value;
    };
    if (const Dim3& size = launch.cluster; size[0] != 0) {
      add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {size[0], size[1], size[2]};
    }
    if (launch.cooperative) add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
    if (launch.programmatic) {
      add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
          .programmaticStreamSerializationAllowed = 1;
    }
    const auto function = static_cast<CUfunction>(launch.function);
    driver_.check(driver_.launch(&config, function, launch.params, nullptr), "launch ",
                  launch.symbol);
  }

  void zero(const Fill& fill, Stream stream) override {
    driver_.check(driver_.fill(fill.address, 0, fill.bytes, static_cast<CUstream>(stream)),
                  "fill memory with zeros");
  }

  void encode(const TensorMap& map, const std::string& label, void* out) override {
    static constexpr cuuint32_t kEveryElement[kMaxTensorMapRank] = {1, 1, 1, 1, 1};
    const CUresult result = driver_.encode_tiled(
        static_cast<CUtensorMap*>(out), map_type(*map.dtype), map.rank,
        reinterpret_cast<void*>(map.address), map.shape, map.stride_bytes + 1, map.box,
        kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle(map.swizzle_bytes, label),
        l2_promotion(map.l2_promotion_bytes, label),
        map.fill_nan ? CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
                     : CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    driver_.check(result, "encode ", label,
                  " (a box row must be a multiple of 16 bytes, and no wider than the swizzle)");
    // Drivers up to CUDA 13.1 can set a bit that lets Blackwell read past a small tensor that is
    // not dense. NVIDIA's remedy, as in CUTLASS, is to clear it. Hopper ignores it.
    if (map.span_bytes() < 128 * 1024 && driver_version() <= 13010) {
      static_cast<CUtensorMap*>(out)->opaque[1] &= ~(uint64_t{1} << 21);
    }
  }

  // Graphs are used only in a primary context: one would escape a green context's share of the GPU,
  // and could outlive a context that its owner destroys. This runs on each call, so it asks only
  // what can have changed since `record`.
  std::optional<uint64_t> graph_stream_id(Stream handle, int device) override {
    const auto stream = static_cast<CUstream>(handle);
    if (stream == CU_STREAM_PER_THREAD) return std::nullopt;  // Each thread has another.
    unsigned long long id = 0;
    // The legacy stream is the current context's, and cannot be captured. Any other keeps its
    // context for life.
    const bool is_known = !stream || stream == CU_STREAM_LEGACY
                              ? is_in_primary(device)
                              : !is_capturing(stream) && !driver_.stream_id(stream, &id);
    if (!is_known || has_attributes(stream)) return std::nullopt;
    return id;
  }

  std::unique_ptr<Graph> record(const Batch& batch, Stream stream) override {
    const int device = current_device();
    CUcontext context = nullptr;
    if (!is_in_primary(device) || driver_.stream_context(static_cast<CUstream>(stream), &context) ||
        context != primary(device)) {
      return nullptr;
    }
    return CudaGraph::record(driver_, context, batch);
  }

  bool is_capturing(Stream stream) override {
    CUstreamCaptureStatus status;
    return driver_.is_capturing(static_cast<CUstream>(stream), &status) != CUDA_SUCCESS ||
           status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  void* record_event(Stream handle) override {
    const auto stream = static_cast<CUstream>(handle);
    CUcontext context = nullptr;  // An event must be of its stream's context.
    CUevent event = nullptr;
    driver_.check(driver_.stream_context(stream, &context), "inspect the stream");
    driver_.check(driver_.push_context(context), "use the stream's context");
    CUresult result = driver_.create_event(&event, CU_EVENT_DISABLE_TIMING);
    if (!result && (result = driver_.record_event(event, stream))) driver_.destroy_event(event);
    driver_.pop_context(&context);
    driver_.check(result, "record an event");
    return event;
  }

  // After any other error the context runs nothing more.
  bool finish_event(void* event) override {
    RelaxedCapture relaxed(driver_);
    const CUresult result = driver_.query_event(static_cast<CUevent>(event));
    if (result == CUDA_SUCCESS) driver_.destroy_event(static_cast<CUevent>(event));
    return result != CUDA_ERROR_NOT_READY;
  }

  void wait() override { driver_.check(driver_.synchronize(), "finish the GPU's work"); }

  void* allocate(size_t bytes) override {
    CUdeviceptr address = 0;
    driver_.check(driver_.allocate(&address, bytes), "allocate ", bytes, " bytes on the GPU");
    return reinterpret_cast<void*>(address);
  }

  void release(void* data) override {
    wait();
    driver_.check(driver_.release(reinterpret_cast<CUdeviceptr>(data)), "free GPU memory");
  }

  void copy(void* to, const void* from, size_t bytes) override {
    wait();
    driver_.check(
        driver_.copy(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes),
        "copy ", bytes, " bytes");
    wait();  // A copy from pageable memory returns before it has arrived.
  }

 private:
  static constexpr int kMaxDevices = 256;

  Cuda() {
    const CUresult result = driver_.init(0);
    if (result == CUDA_ERROR_NOT_INITIALIZED) {
      fail("cannot start CUDA, which happens in a process forked after its parent used the GPU; ",
           "start workers with the 'spawn' method: ", driver_.explain(result));
    }
    driver_.check(result, "start CUDA");
  }

  int driver_version() {
    int version = 0;
    driver_.check(driver_.driver_version(&version), "read the driver's version");
    return version;
  }

  // A plain launch takes these from its stream, and a graph does not. They can change at any time.
  // A graph does take the stream's priority.
  bool has_attributes(CUstream stream) {
    CUstreamAttrValue value;
    const auto unknown = [&](CUstreamAttrID id) {
      return driver_.stream_attribute(stream, id, &value) != CUDA_SUCCESS;
    };
    return unknown(CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW) ||
           value.accessPolicyWindow.num_bytes || unknown(CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN) ||
           value.memSyncDomain != CU_LAUNCH_MEM_SYNC_DOMAIN_DEFAULT ||
           unknown(CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP) || value.memSyncDomainMap.default_;
  }

  // This does not start a primary context that nobody uses.
  bool is_in_primary(int device) {
    CUcontext context = nullptr;
    if (driver_.current_context(&context)) return false;
    unsigned flags = 0;
    int active = primaries_[device] != nullptr;
    if (!active && driver_.primary_state(device, &flags, &active)) return false;
    return active && context == primary(device);
  }

  int attribute(CUdevice_attribute which, int device) {
    int value = 0;
    driver_.check(driver_.device_attribute(&value, which, device), "inspect GPU ", device);
    return value;
  }

  // For the current context. The driver is asked only when the id is not the last that was seen.
  bool is_on(unsigned long long context_id, int device) {
    if (device < 0 || device >= kMaxDevices) return false;
    if (last_seen_[device].load(std::memory_order_relaxed) == context_id + 1) return true;
    if (current_device() != device) return false;
    last_seen_[device] = context_id + 1;
    return true;
  }

  // Retained for good, so that what is loaded in it stays.
  CUcontext primary(int device) {
    if (device < 0 || device >= kMaxDevices) fail("there is no GPU ", device);
    CUcontext context = primaries_[device];
    if (!context) {
      RelaxedCapture relaxed(driver_);
      driver_.check(driver_.retain_primary(&context, device), "use GPU ", device);
      primaries_[device] = context;
    }
    return context;
  }

  // clang-format off
  static CUtensorMapDataType map_type(const Dtype& dtype) {
    switch (dtype.code) {
      case text_code("fp16"): return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
      case text_code("bf16"): return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
      case text_code("fp32"): return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
      case text_code("fp64"): return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
      case text_code("int32"): return CU_TENSOR_MAP_DATA_TYPE_INT32;
      case text_code("int64"): return CU_TENSOR_MAP_DATA_TYPE_INT64;
    }
    switch (dtype.bytes) {
      case 1: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
      case 2: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
      case 4: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
      default: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    }
  }

  static CUtensorMapSwizzle swizzle(int64_t bytes, const std::string& label) {
    switch (bytes) {
      case 0: return CU_TENSOR_MAP_SWIZZLE_NONE;
      case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
      case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
      case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
      default: fail(label, " needs a swizzle of 0, 32, 64 or 128, not ", bytes);
    }
  }

  static CUtensorMapL2promotion l2_promotion(int64_t bytes, const std::string& label) {
    switch (bytes) {
      case 0: return CU_TENSOR_MAP_L2_PROMOTION_NONE;
      case 64: return CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
      case 128: return CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
      case 256: return CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
      default: fail(label, " needs an l2_promotion of 0, 64, 128 or 256, not ", bytes);
    }
  }
  // clang-format on

  CudaDriver driver_;
  std::mutex mutex_;
  std::unordered_map<void*, bool> suits_graphs_;                 // By function.
  std::atomic<unsigned long long> last_seen_[kMaxDevices] = {};  // An id plus one.
  std::atomic<CUcontext> primaries_[kMaxDevices] = {};
};

}  // namespace artifact_loader
