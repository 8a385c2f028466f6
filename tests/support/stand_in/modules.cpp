// The rest of libcuda that Triton's own launcher calls, so that its launches can be compared.

#include <cuda.h>

#include <cstdio>
#include <cstdlib>

#include "machine.hpp"

using namespace stand_in;

CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  const char* model = std::getenv("STAND_IN_MODEL");
  return std::snprintf(name, size, "%s", model ? model : "Stand-in"), CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack().empty()) context_stack().pop_back();
  return cuCtxPushCurrent(context);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER(CUresult);
  *module = static_cast<CUmodule>(m.load(image));
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
  CUkernel kernel;
  if (CUresult error = cuLibraryGetKernel(&kernel, reinterpret_cast<CUlibrary>(module), symbol)) {
    return error;
  }
  return cuKernelGetFunction(function, kernel);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return *value = 0, CUDA_SUCCESS; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

CUresult cuFuncGetModule(CUmodule* module, CUfunction function) {
  return *module = reinterpret_cast<CUmodule>(function), CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  ENTER(CUresult);
  return *static_cast<CUdeviceptr*>(value) = address, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int*, CUfunction, const CUlaunchConfig*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
