// The CUDA driver's functions, found at run time, each at a stated version of its interface.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <string>

#include "artifact_loader/error.hpp"

namespace artifact_loader {

class CudaDriver {
  // These come first because the functions below are found as they are initialised.
  PFN_cuGetProcAddress_v12000 find_address_ = open();

  static PFN_cuGetProcAddress_v12000 open() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) fail("there is no NVIDIA driver: ", dlerror());
    void* address = dlsym(library, "cuGetProcAddress_v2");
    if (!address) fail("the NVIDIA driver is too old; it must support CUDA 12.4");
    return reinterpret_cast<PFN_cuGetProcAddress_v12000>(address);
  }

 public:
  void* find(const char* name, int version) const {
    void* address = nullptr;
    find_address_(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (!address) fail("the NVIDIA driver has no ", name, "; it must support CUDA 12.4");
    return address;
  }

#define ARTIFACT_LOADER_FUNCTION(member, name, version) \
  PFN_##name##_v##version member = reinterpret_cast<PFN_##name##_v##version>(find(#name, version))

  ARTIFACT_LOADER_FUNCTION(error_name, cuGetErrorName, 6000);
  ARTIFACT_LOADER_FUNCTION(error_text, cuGetErrorString, 6000);
  ARTIFACT_LOADER_FUNCTION(init, cuInit, 2000);
  ARTIFACT_LOADER_FUNCTION(driver_version, cuDriverGetVersion, 2020);
  ARTIFACT_LOADER_FUNCTION(device_count, cuDeviceGetCount, 2000);
  ARTIFACT_LOADER_FUNCTION(device_attribute, cuDeviceGetAttribute, 2000);
  ARTIFACT_LOADER_FUNCTION(retain_primary, cuDevicePrimaryCtxRetain, 7000);
  ARTIFACT_LOADER_FUNCTION(primary_state, cuDevicePrimaryCtxGetState, 7000);
  ARTIFACT_LOADER_FUNCTION(current_context, cuCtxGetCurrent, 4000);
  ARTIFACT_LOADER_FUNCTION(context_device, cuCtxGetDevice, 2000);
  ARTIFACT_LOADER_FUNCTION(context_id, cuCtxGetId, 12000);
  ARTIFACT_LOADER_FUNCTION(push_context, cuCtxPushCurrent, 4000);
  ARTIFACT_LOADER_FUNCTION(pop_context, cuCtxPopCurrent, 4000);
  ARTIFACT_LOADER_FUNCTION(synchronize, cuCtxSynchronize, 2000);
  ARTIFACT_LOADER_FUNCTION(function_attribute, cuFuncGetAttribute, 2020);
  ARTIFACT_LOADER_FUNCTION(set_function_attribute, cuFuncSetAttribute, 9000);
  ARTIFACT_LOADER_FUNCTION(param_info, cuFuncGetParamInfo, 12040);
  ARTIFACT_LOADER_FUNCTION(launch, cuLaunchKernelEx, 11060);
  ARTIFACT_LOADER_FUNCTION(fill, cuMemsetD8Async, 3020);
  ARTIFACT_LOADER_FUNCTION(encode_tiled, cuTensorMapEncodeTiled, 12000);
  ARTIFACT_LOADER_FUNCTION(is_capturing, cuStreamIsCapturing, 10000);
  ARTIFACT_LOADER_FUNCTION(stream_context, cuStreamGetCtx, 9020);
  ARTIFACT_LOADER_FUNCTION(stream_id, cuStreamGetId, 12000);
  ARTIFACT_LOADER_FUNCTION(stream_attribute, cuStreamGetAttribute, 11000);
  ARTIFACT_LOADER_FUNCTION(create_event, cuEventCreate, 2000);
  ARTIFACT_LOADER_FUNCTION(record_event, cuEventRecord, 2000);
  ARTIFACT_LOADER_FUNCTION(query_event, cuEventQuery, 2000);
  ARTIFACT_LOADER_FUNCTION(destroy_event, cuEventDestroy, 4000);
  ARTIFACT_LOADER_FUNCTION(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010);
  ARTIFACT_LOADER_FUNCTION(create_graph, cuGraphCreate, 10000);
  ARTIFACT_LOADER_FUNCTION(add_kernel_node, cuGraphAddKernelNode, 12000);
  ARTIFACT_LOADER_FUNCTION(add_fill_node, cuGraphAddMemsetNode, 10000);
  ARTIFACT_LOADER_FUNCTION(instantiate, cuGraphInstantiateWithFlags, 11040);
  ARTIFACT_LOADER_FUNCTION(update_kernel_node, cuGraphExecKernelNodeSetParams, 12000);
  ARTIFACT_LOADER_FUNCTION(update_fill_node, cuGraphExecMemsetNodeSetParams, 10020);
  ARTIFACT_LOADER_FUNCTION(launch_graph, cuGraphLaunch, 10000);
  ARTIFACT_LOADER_FUNCTION(destroy_executable, cuGraphExecDestroy, 10000);
  ARTIFACT_LOADER_FUNCTION(destroy_graph, cuGraphDestroy, 10000);
  ARTIFACT_LOADER_FUNCTION(allocate, cuMemAlloc, 3020);
  ARTIFACT_LOADER_FUNCTION(release, cuMemFree, 3020);
  ARTIFACT_LOADER_FUNCTION(copy, cuMemcpy, 4000);

#undef ARTIFACT_LOADER_FUNCTION

  template <typename... Parts>
  void check(CUresult result, const Parts&... action) const {
    if (result != CUDA_SUCCESS) fail("cannot ", action..., ": ", explain(result));
  }

  std::string explain(CUresult result) const {
    const char *name = nullptr, *text = nullptr;
    error_name(result, &name);
    error_text(result, &text);
    return std::string(name ? name : "error") + " (" + std::to_string(result) + "), " +
           (text ? text : "which the driver does not know");
  }
};

// While any thread captures in the global mode, a call that may allocate would spoil its capture.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const CudaDriver& driver) : driver_(driver) {
    driver_.exchange_capture_mode(&mode_);
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }

 private:
  const CudaDriver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace artifact_loader
