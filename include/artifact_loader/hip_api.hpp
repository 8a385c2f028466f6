// The part of HIP's interface that the runner uses, declared here so that it builds without ROCm.
//
// A test compares each type, constant and offset with HIP's own headers.
#pragma once

#include <cstddef>

namespace artifact_loader::hip {

using Result = int;

constexpr Result kErrorNotReady = 600;
constexpr int kCaptureStatusNone = 0;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kMemcpyDefault = 4;
constexpr int kCaptureModeRelaxed = 2;
constexpr int kFunctionMaxThreads = 0;
constexpr int kFunctionStaticSharedBytes = 1;
constexpr int kDeviceMultiprocessors = 63;
constexpr int kDeviceSharedBytesPerBlock = 74;
constexpr int kDevicePciChipId = 10020;  // From ROCm 7.1.

// hipDeviceProp_tR0600, whose layout is fixed from ROCm 6.0.
struct alignas(8) DeviceProperties {
  char before[1160];
  char arch_name[256];
  char after[56];
};

// Handles are `void*` and enums are `int`.
#define ARTIFACT_LOADER_HIP_FUNCTIONS(FUNCTION)                                                    \
  FUNCTION(hipGetErrorName, const char*(Result))                                                   \
  FUNCTION(hipGetLastError, Result())                                                              \
  FUNCTION(hipInit, Result(unsigned))                                                              \
  FUNCTION(hipGetDeviceCount, Result(int*))                                                        \
  FUNCTION(hipGetDevice, Result(int*))                                                             \
  FUNCTION(hipSetDevice, Result(int))                                                              \
  FUNCTION(hipGetDevicePropertiesR0600, Result(DeviceProperties*, int))                            \
  FUNCTION(hipDeviceGetAttribute, Result(int*, int, int))                                          \
  FUNCTION(hipDeviceSynchronize, Result())                                                         \
  FUNCTION(hipThreadExchangeStreamCaptureMode, Result(int*))                                       \
  FUNCTION(hipModuleLoadData, Result(void**, const void*))                                         \
  FUNCTION(hipModuleGetFunction, Result(void**, void*, const char*))                               \
  FUNCTION(hipFuncGetAttribute, Result(int*, int, void*))                                          \
  FUNCTION(hipModuleLaunchKernel, Result(void*, unsigned, unsigned, unsigned, unsigned, unsigned,  \
                                         unsigned, unsigned, void*, void**, void**))               \
  FUNCTION(hipModuleLaunchCooperativeKernel, Result(void*, unsigned, unsigned, unsigned, unsigned, \
                                                    unsigned, unsigned, unsigned, void*, void**))  \
  FUNCTION(hipMemsetAsync, Result(void*, int, size_t, void*))                                      \
  FUNCTION(hipStreamIsCapturing, Result(void*, int*))                                              \
  FUNCTION(hipEventCreateWithFlags, Result(void**, unsigned))                                      \
  FUNCTION(hipEventRecord, Result(void*, void*))                                                   \
  FUNCTION(hipEventQuery, Result(void*))                                                           \
  FUNCTION(hipEventDestroy, Result(void*))                                                         \
  FUNCTION(hipMalloc, Result(void**, size_t))                                                      \
  FUNCTION(hipFree, Result(void*))                                                                 \
  FUNCTION(hipMemcpy, Result(void*, const void*, size_t, int))

}  // namespace artifact_loader::hip
