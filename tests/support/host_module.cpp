// A host module that needs no GPU. The stand-in driver's memory is the host's, so it can compute.

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <sstream>

using tvm::ffi::TensorView;

namespace {

std::string last_call;

// Tests change this text in the binary, to get another module without compiling again.
std::string version() {
  static const volatile char text[] = "version 1";
  return std::string(1, text[8]);
}

void scale(TensorView x, TensorView out, double factor) {
  if (factor < 0) TVM_FFI_THROW(ValueError) << "the factor is negative";
  for (int64_t row = 0; row < x.size(0); ++row) {
    const float* from = static_cast<const float*>(x.data_ptr()) + row * x.stride(0);
    float* to = static_cast<float*>(out.data_ptr()) + row * out.stride(0);
    for (int64_t at = 0; at < x.size(1); ++at) to[at] = from[at] * factor;
  }
}

std::string recall() { return last_call; }

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(version, version);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(scale, scale);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(recall, recall);

// Notes whatever it is given, as TVM-FFI's own headers read it.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_note(void*, const TVMFFIAny* args, int32_t count,
                                                 TVMFFIAny*) {
  std::ostringstream text;
  text << "stream " << reinterpret_cast<uintptr_t>(TVMFFIEnvGetStream(kDLCUDA, 0));
  for (int at = 0; at < count; ++at) {
    const auto value = tvm::ffi::AnyView::CopyFromTVMFFIAny(args[at]);
    text << "; ";
    if (const auto tensor = value.try_cast<TensorView>()) {
      text << tensor->dtype() << " on " << tensor->device().device_type;
      for (int axis = 0; axis < tensor->ndim(); ++axis) {
        text << " " << tensor->size(axis) << ":" << tensor->stride(axis);
      }
    } else {
      text << value.GetTypeKey();
      if (const auto number = value.try_cast<double>()) text << " " << *number;
    }
  }
  last_call = text.str();
  return 0;
}
