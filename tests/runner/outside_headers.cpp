// Compiles only if what we declare of DLPack and HIP agrees with their own headers.

#include <ATen/dlpack.h>
#include <cuda.h>
#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <type_traits>

#include "artifact_loader/dtype.hpp"
#include "artifact_loader/hip_api.hpp"
#include "dlpack.hpp"

using namespace artifact_loader;

// What a type is to the calling convention, and what it points to as far as we look.
template <typename T>
constexpr size_t kind() {
  using Pointee = std::remove_pointer_t<T>;
  if constexpr (!std::is_pointer_v<T>) {
    return sizeof(T);
  } else if constexpr (std::is_scalar_v<Pointee>) {
    return 100 + sizeof(Pointee);
  }
  return 100;
}

template <typename Result, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool alike(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
  return kind<Result>() == kind<TheirResult>() && ((kind<Ours>() == kind<Theirs>()) && ...);
}

// hipMalloc is also a template, which this looks past.
#define hipMalloc static_cast<hipError_t (*)(void**, size_t)>(hipMalloc)

namespace artifact_loader::hip {
#define SAME_FUNCTION(name, ...) \
  static_assert(alike(std::add_pointer_t<__VA_ARGS__>{}, name), #name);
ARTIFACT_LOADER_HIP_FUNCTIONS(SAME_FUNCTION)
}  // namespace artifact_loader::hip

static_assert(alignof(CUtensorMap) == 128);  // As kernel_meta/launch/params.py has it.

static_assert(hipSuccess == 0);
static_assert(hip::kErrorNotReady == hipErrorNotReady);
static_assert(hip::kCaptureStatusNone == hipStreamCaptureStatusNone);
static_assert(hip::kEventDisableTiming == hipEventDisableTiming);
static_assert(hip::kMemcpyDefault == hipMemcpyDefault);
static_assert(hip::kCaptureModeRelaxed == hipStreamCaptureModeRelaxed);
static_assert(hip::kFunctionMaxThreads == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
static_assert(hip::kFunctionStaticSharedBytes == HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
static_assert(hip::kDeviceMultiprocessors == hipDeviceAttributeMultiprocessorCount);
static_assert(hip::kDeviceSharedBytesPerBlock == hipDeviceAttributeMaxSharedMemoryPerBlock);
static_assert(hip::kDevicePciChipId == hipDeviceAttributePciChipId);
static_assert(sizeof(hip::DeviceProperties) == sizeof(hipDeviceProp_tR0600));
static_assert(alignof(hip::DeviceProperties) == alignof(hipDeviceProp_tR0600));
static_assert(offsetof(hip::DeviceProperties, arch_name) ==
              offsetof(hipDeviceProp_tR0600, gcnArchName));

#define SAME_FIELD(Ours, Theirs, field)                                     \
  static_assert(sizeof(dlpack::Ours) == sizeof(Theirs) &&                   \
                offsetof(dlpack::Ours, field) == offsetof(Theirs, field) && \
                sizeof(dlpack::Ours::field) == sizeof(Theirs::field))
#define SAME_ENTRY(field)                            \
  SAME_FIELD(ExchangeApi, DLPackExchangeAPI, field); \
  static_assert(alike(dlpack::ExchangeApi{}.field, DLPackExchangeAPI{}.field))

SAME_FIELD(Version, DLPackVersion, major);
SAME_FIELD(Device, DLDevice, device_id);
SAME_FIELD(DataType, DLDataType, bits);
SAME_FIELD(DataType, DLDataType, lanes);
SAME_FIELD(Tensor, DLTensor, device);
SAME_FIELD(Tensor, DLTensor, ndim);
SAME_FIELD(Tensor, DLTensor, dtype);
SAME_FIELD(Tensor, DLTensor, shape);
SAME_FIELD(Tensor, DLTensor, strides);
SAME_FIELD(Tensor, DLTensor, byte_offset);
SAME_FIELD(ManagedTensor, DLManagedTensor, manager_ctx);
SAME_FIELD(ManagedTensor, DLManagedTensor, deleter);
SAME_FIELD(VersionedTensor, DLManagedTensorVersioned, deleter);
SAME_FIELD(VersionedTensor, DLManagedTensorVersioned, flags);
SAME_FIELD(VersionedTensor, DLManagedTensorVersioned, dl_tensor);
SAME_FIELD(ExchangeHeader, DLPackExchangeAPIHeader, prev_api);
SAME_ENTRY(managed_tensor_allocator);
SAME_ENTRY(dltensor_from_py_object_no_sync);
SAME_ENTRY(current_work_stream);

static_assert(dlpack::kMajorVersion == DLPACK_MAJOR_VERSION);
static_assert(dlpack::kCpu == kDLCPU && dlpack::kCuda == kDLCUDA && dlpack::kRocm == kDLROCM &&
              dlpack::kCudaManaged == kDLCUDAManaged);
static_assert(dlpack::kReadOnly == DLPACK_FLAG_BITMASK_READ_ONLY &&
              dlpack::kCopied == DLPACK_FLAG_BITMASK_IS_COPIED);
