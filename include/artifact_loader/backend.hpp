// What the runner needs of a GPU driver. cuda.hpp and hip.hpp each provide it.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "artifact_loader/dtype.hpp"
#include "artifact_loader/error.hpp"

namespace artifact_loader {

using Stream = void*;
using Dim3 = std::array<uint32_t, 3>;

constexpr size_t kMaxKernels = 32;
constexpr size_t kMaxFills = 65;  // Each output, and the workspaces as one.
constexpr size_t kTensorMapBytes = 128;
constexpr int kMaxTensorMapRank = 5;

struct DeviceInfo {
  std::string arch;
  int driver_version;  // 0 where it is not a CUDA version.
  int sm_count;
};

// A kernel that is ready to launch in one context.
struct Function {
  void* handle;
  int max_threads;
  int max_shared_bytes;                       // This counts dynamic shared memory only.
  std::optional<std::vector<size_t>> params;  // Their sizes, where the driver tells them.
  bool suits_graphs = false;                  // It is known not to let the next launch start early.
};

struct Launch {
  void* function;
  const char* symbol;
  Dim3 grid, block;
  Dim3 cluster;  // Zeros for none.
  uint32_t shared_bytes;
  bool cooperative, programmatic;
  void** params;
  std::string_view param_bytes;  // The buffer that `params` point into.

  bool has_attributes() const { return cluster[0] != 0 || cooperative || programmatic; }
};

struct Fill {
  uintptr_t address;
  size_t bytes;
};

// All that one call puts on a stream: fills with zeros, then launches.
struct Batch {
  Batch() {}  // Leaves the arrays uninitialised.

  size_t fill_count = 0, launch_count = 0;
  uint32_t kernel_mask = 0;  // Which of the op's kernels run.
  bool suits_graphs = true;  // Every kernel so far does.
  Fill fills[kMaxFills];
  Launch launches[kMaxKernels];
};

// Dimensions are innermost first here, as the driver takes them.
struct TensorMap {
  uintptr_t address;
  const Dtype* dtype;
  int rank;
  uint64_t shape[kMaxTensorMapRank], stride_bytes[kMaxTensorMapRank];
  uint32_t box[kMaxTensorMapRank];
  int64_t swizzle_bytes, l2_promotion_bytes;
  bool fill_nan;

  // From the first element to the end of the last.
  uint64_t span_bytes() const {
    uint64_t bytes = shape[0] * dtype->bytes;
    for (int axis = 1; axis < rank; ++axis) bytes += (shape[axis] - 1) * stride_bytes[axis];
    return bytes;
  }
};

// A batch in the driver's own form, which is cheaper to launch again than its parts.
class Graph {
 public:
  virtual ~Graph() = default;
  // False, with nothing launched, if it cannot take the batch's new values.
  virtual bool relaunch(const Batch& batch, Stream stream) = 0;
};

class Backend {
 public:
  struct Context {
    uint64_t id;   // Never reused, so handles can be filed under it.
    int previous;  // For `leave`; -1 if the thread's context was already right.
  };

  virtual ~Backend() = default;

  virtual int device_count() = 0;
  virtual int current_device() = 0;
  virtual DeviceInfo describe(int device) = 0;

  // Makes a context of the device current. All that follows acts on the current context.
  virtual Context enter(int device) = 0;
  virtual void leave(const Context& context) noexcept = 0;

  // Lifts the kernel's limits to the device's, once, so that no launch has to change them.
  virtual Function prepare(void* handle, const std::string& symbol, int device) = 0;
  virtual bool has_clusters() const { return true; }
  virtual void launch(const Launch& launch, Stream stream) = 0;
  virtual void zero(const Fill& fill, Stream stream) = 0;
  virtual void encode(const TensorMap&, const std::string& label, void* /*aligned_out*/) {
    fail(label, ": this GPU has no tensor maps");
  }

  // The stream's identity, which is never reused as its handle may be. There is none unless a graph
  // launched there now would act just as the batch's own launches would.
  virtual std::optional<uint64_t> graph_stream_id(Stream, int /*device*/) { return std::nullopt; }
  virtual std::unique_ptr<Graph> record(const Batch&, Stream) { return nullptr; }

  virtual bool is_capturing(Stream) { return false; }
  // An event follows the work that is on the stream now. `finish_event` frees it once that has run.
  virtual void* record_event(Stream) { fail("this back end has no events"); }
  virtual bool finish_event(void*) { return true; }

  // Plain memory, for hosts with no framework. `release` and `copy` wait for the device first.
  virtual void wait() = 0;
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* data) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  static bool forked() { return forked_; }

  static void refuse_fork() {
    if (forked_) {
      fail("this process was forked after its parent used the GPU, which drivers do not allow; ",
           "start workers with the 'spawn' method, or fork before the first GPU call");
    }
  }

 protected:
  // Makes a back end once. It is never destroyed, since ops may be destroyed later than any static.
  template <typename Make>
  static auto& start(Make make) {
    refuse_fork();
    static std::atomic<decltype(make())> started{nullptr};
    if (auto* backend = started.load(std::memory_order_acquire)) return *backend;
    // A child that is forked from here on is refused above, and so never waits for the static.
    ++users_;
    try {
      static auto* backend = make();
      started = backend;
      return *backend;
    } catch (...) {
      --users_;
      throw;
    }
  }

 private:
  static inline bool forked_ = false;
  static inline std::atomic<int> users_{0};
  static inline const int fork_watch_ =
      pthread_atfork(nullptr, nullptr, [] { forked_ = users_ > 0; });
};

class DeviceScope {
 public:
  DeviceScope(Backend& backend, int device) : backend(backend), device(device) {
    Backend::refuse_fork();
    context_ = backend.enter(device);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (context_.previous >= 0) backend.leave(context_);
  }

  uint64_t context_id() const { return context_.id; }

  Backend& backend;
  const int device;

 private:
  Backend::Context context_;
};

}  // namespace artifact_loader
