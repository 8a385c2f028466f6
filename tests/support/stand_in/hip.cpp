// A stand-in for HIP's runtime, compiled against HIP's own declarations.

#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <cstring>

#include "machine.hpp"

using namespace stand_in;

#define HIP_ENTER ENTER(hipError_t)

namespace {

thread_local int current = 0;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
std::map<void*, int> module_devices;

hipError_t launch(hipFunction_t function, std::initializer_list<unsigned> sizes, hipStream_t stream,
                  void** params, bool cooperative) {
  Work work = work_for(function, params);
  if (work.function->context->device != current) return hipErrorInvalidHandle;
  std::memcpy(work.grid, sizes.begin(), sizeof work.grid);
  std::memcpy(work.block, sizes.begin() + 3, sizeof work.block);
  work.shared = sizes.begin()[6];
  work.cooperative = cooperative;
  return machine().run(work, stream, false), hipSuccess;
}

}  // namespace

// clang-format off
const char* hipGetErrorName(hipError_t) { return "hipError"; }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipInit(unsigned) { return hipSuccess; }
hipError_t hipDeviceSynchronize() { return hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { HIP_ENTER; return *count = m.amd.size(), hipSuccess; }
hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }
hipError_t hipMalloc(void** data, size_t bytes) { return *data = allocate(bytes), hipSuccess; }
hipError_t hipFree(void* data) { return std::free(data), hipSuccess; }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { HIP_ENTER; return *event = reinterpret_cast<hipEvent_t>(m.next_id++), hipSuccess; }
hipError_t hipEventRecord(hipEvent_t, hipStream_t) { HIP_ENTER; return hipSuccess; }
hipError_t hipEventQuery(hipEvent_t) { HIP_ENTER; return hipSuccess; }
hipError_t hipEventDestroy(hipEvent_t) { HIP_ENTER; return hipSuccess; }
// clang-format on

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  HIP_ENTER;
  *status = m.capturing.count(stream) ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  if (static_cast<size_t>(device) >= machine().amd.size()) return hipErrorInvalidDevice;
  return current = device, hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  *properties = {};
  return std::strcpy(properties->gcnArchName, machine().amd.at(device).first.c_str()), hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int device) {
  const std::map<hipDeviceAttribute_t, int> values{
      {hipDeviceAttributeMultiprocessorCount, 304},
      {hipDeviceAttributeMaxSharedMemoryPerBlock, 64 * 1024},
      {hipDeviceAttributePciChipId, machine().amd.at(device).second}};
  return (*value = values.at(which)) ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  HIP_ENTER;
  if (!m.capturing.empty() && capture_mode != hipStreamCaptureModeRelaxed) {
    return hipErrorStreamCaptureUnsupported;
  }
  *module = static_cast<hipModule_t>(m.load(image));
  module_devices[*module] = current;
  return *module ? hipSuccess : hipErrorInvalidImage;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* symbol) {
  HIP_ENTER;
  const Kernel* kernel = find_kernel(module, symbol);
  if (!kernel) return hipErrorNotFound;
  *function =
      reinterpret_cast<hipFunction_t>(m.function_in(&m.primaries[module_devices[module]], *kernel));
  return hipSuccess;
}

hipError_t hipFuncGetAttribute(int* value, hipFunction_attribute which, hipFunction_t function) {
  const Kernel& kernel = reinterpret_cast<Function*>(function)->kernel;
  *value = which == HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES ? kernel.static_shared : kernel.threads;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void** params, void** extra) {
  HIP_ENTER;
  if (extra) return hipErrorInvalidValue;
  return launch(function, {gx, gy, gz, bx, by, bz, shared}, stream, params, false);
}

hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t function, unsigned gx, unsigned gy,
                                            unsigned gz, unsigned bx, unsigned by, unsigned bz,
                                            unsigned shared, hipStream_t stream, void** params) {
  HIP_ENTER;
  return launch(function, {gx, gy, gz, bx, by, bz, shared}, stream, params, true);
}

hipError_t hipMemsetAsync(void* data, int value, size_t bytes, hipStream_t stream) {
  HIP_ENTER;
  if (value != 0) return hipErrorInvalidValue;
  Work work;
  work.fill_address = reinterpret_cast<uintptr_t>(data), work.fill_bytes = bytes;
  return m.run(work, stream, false), hipSuccess;
}

hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind) {
  return std::memcpy(to, from, bytes), hipSuccess;
}
