// The HIP back end, for ROCm 6.0 and later. It has run only against a stand-in for the runtime.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <string>

#include "artifact_loader/backend.hpp"
#include "artifact_loader/hip_api.hpp"

namespace artifact_loader {
namespace hip {

class Runtime {
  void* library_ = open();  // First, because the functions below are found as they are initialised.

  // A framework may bring its own copy, and only that one knows the framework's streams.
  static void* open() {
    for (int already_loaded : {RTLD_NOLOAD, 0}) {
      for (const char* name : {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                               "/opt/rocm/lib/libamdhip64.so"}) {
        if (void* library = dlopen(name, RTLD_NOW | already_loaded)) return library;
      }
    }
    fail("there is no AMD runtime: libamdhip64.so was not found");
  }

  void* find(const char* name) const {
    void* address = dlsym(library_, name);
    if (!address) fail("the HIP runtime has no ", name, "; ROCm 6.0 or later is needed");
    return address;
  }

 public:
#define ARTIFACT_LOADER_FUNCTION(name, ...) \
  std::add_pointer_t<__VA_ARGS__> name = reinterpret_cast<decltype(name)>(find(#name));
  ARTIFACT_LOADER_HIP_FUNCTIONS(ARTIFACT_LOADER_FUNCTION)
#undef ARTIFACT_LOADER_FUNCTION

  template <typename... Parts>
  void check(Result result, const Parts&... action) const {
    if (result == 0) return;
    hipGetLastError();  // Or the framework would report our error as that of its next launch.
    fail("cannot ", action..., ": ", hipGetErrorName(result), " (", result, ")");
  }
};

}  // namespace hip

class Hip final : public Backend {
 public:
  static Hip& get() {
    return start([] { return new Hip; });
  }

  // A module belongs to the current device.
  void* load_module(const void* image) {
    void* module = nullptr;
    int mode = hip::kCaptureModeRelaxed;  // Loading allocates, which would spoil a capture.
    api_.hipThreadExchangeStreamCaptureMode(&mode);
    const hip::Result result = api_.hipModuleLoadData(&module, image);
    api_.hipThreadExchangeStreamCaptureMode(&mode);
    api_.check(result, "load a code object");
    return module;
  }

  void* find_function(void* module, const std::string& symbol) {
    void* function = nullptr;
    api_.check(api_.hipModuleGetFunction(&function, module, symbol.c_str()), "find ", symbol);
    return function;
  }

  int device_count() override {
    int count = 0;
    api_.check(api_.hipGetDeviceCount(&count), "count the AMD GPUs");
    return count;
  }

  int current_device() override {
    int device = 0;
    api_.check(api_.hipGetDevice(&device), "find the current AMD GPU");
    return device;
  }

  DeviceInfo describe(int device) override {
    hip::DeviceProperties properties{};
    api_.check(api_.hipGetDevicePropertiesR0600(&properties, device), "inspect GPU ", device);
    std::string arch = properties.arch_name;
    arch = arch.substr(0, arch.find(':'));  // Features follow, as in gfx942:sramecc+:xnack-.
    if (arch == "gfx942") arch += model(device);
    return {arch, 0, attribute(hip::kDeviceMultiprocessors, device)};
  }

  Context enter(int device) override {
    const int previous = current_device();
    if (previous != device) api_.check(api_.hipSetDevice(device), "use GPU ", device);
    return {static_cast<uint64_t>(device), previous != device ? previous : -1};
  }

  void leave(const Context& context) noexcept override { api_.hipSetDevice(context.previous); }

  Function prepare(void* handle, const std::string& symbol, int device) override {
    const auto get = [&](int which) {
      int value = 0;
      api_.check(api_.hipFuncGetAttribute(&value, which, handle), "inspect ", symbol);
      return value;
    };
    const int shared =
        attribute(hip::kDeviceSharedBytesPerBlock, device) - get(hip::kFunctionStaticSharedBytes);
    return {handle, get(hip::kFunctionMaxThreads), shared, std::nullopt};
  }

  // gfx1250 has them, but the releases of HIP that these declarations follow cannot ask for one.
  bool has_clusters() const override { return false; }

  // `programmatic` only allows an overlap, so a launch without one is still right.
  void launch(const Launch& launch, Stream stream) override {
    const auto with = [&](auto function, auto... extra) {
      return function(launch.function, launch.grid[0], launch.grid[1], launch.grid[2],
                      launch.block[0], launch.block[1], launch.block[2], launch.shared_bytes,
                      stream, launch.params, extra...);
    };
    api_.check(launch.cooperative ? with(api_.hipModuleLaunchCooperativeKernel)
                                  : with(api_.hipModuleLaunchKernel, nullptr),
               "launch ", launch.symbol);
  }

  void zero(const Fill& fill, Stream stream) override {
    api_.check(api_.hipMemsetAsync(reinterpret_cast<void*>(fill.address), 0, fill.bytes, stream),
               "fill memory with zeros");
  }

  bool is_capturing(Stream stream) override {
    int status = hip::kCaptureStatusNone;
    if (api_.hipStreamIsCapturing(stream, &status) == 0) return status != hip::kCaptureStatusNone;
    api_.hipGetLastError();
    return true;
  }

  void* record_event(Stream stream) override {
    void* event = nullptr;
    api_.check(api_.hipEventCreateWithFlags(&event, hip::kEventDisableTiming), "make an event");
    api_.check(api_.hipEventRecord(event, stream), "record an event");
    return event;
  }

  bool finish_event(void* event) override {
    int mode = hip::kCaptureModeRelaxed;
    api_.hipThreadExchangeStreamCaptureMode(&mode);
    const bool finished = api_.hipEventQuery(event) != hip::kErrorNotReady;
    if (finished) api_.hipEventDestroy(event);
    api_.hipThreadExchangeStreamCaptureMode(&mode);
    return finished;
  }

  void wait() override { api_.check(api_.hipDeviceSynchronize(), "finish the GPU's work"); }

  void* allocate(size_t bytes) override {
    void* data = nullptr;
    api_.check(api_.hipMalloc(&data, bytes), "allocate ", bytes, " bytes on the GPU");
    return data;
  }

  void release(void* data) override {
    wait();
    api_.check(api_.hipFree(data), "free GPU memory");
  }

  void copy(void* to, const void* from, size_t bytes) override {
    wait();
    api_.check(api_.hipMemcpy(to, from, bytes, hip::kMemcpyDefault), "copy ", bytes, " bytes");
    wait();
  }

 private:
  Hip() { api_.check(api_.hipInit(0), "start HIP"); }

  int attribute(int which, int device) {
    int value = 0;
    api_.check(api_.hipDeviceGetAttribute(&value, which, device), "inspect GPU ", device);
    return value;
  }

  // Some gfx942 kernels are built for one model. Where the runtime cannot say, none is guessed.
  const char* model(int device) {
    static constexpr int kMi308[] = {0x74a2, 0x74a8, 0x74b6, 0x74bc};
    int chip = 0;
    if (api_.hipDeviceGetAttribute(&chip, hip::kDevicePciChipId, device) != 0) {
      api_.hipGetLastError();
      return "";
    }
    return std::count(std::begin(kMi308), std::end(kMi308), chip) ? "-mi308" : "-mi300";
  }

  hip::Runtime api_;
};

}  // namespace artifact_loader
