// What DLPack does not tell of a torch tensor: lazy negation, and its place in autograd.
//
// Asking through torch's Python methods would cost a quarter of a call. They also run the overrides
// of subclasses and modes, and release the GIL. So this calls the C++ functions that they wrap.
#pragma once

#include "python.hpp"

namespace artifact_loader::python {

class Torch {
 public:
  // If this release of torch lacks a function, every call takes the slow way through Python.
  explicit Torch(nb::handle type) {
    const nb::str path(imported("torch._C", "__file__"));
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [&](auto& function, const char* symbol) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, symbol));
      return function != nullptr;
    };
    if (library && find(is_neg_, "_ZN2at6native6is_negERKNS_6TensorE") &&
        find(is_inference_, "_ZN2at6native12is_inferenceERKNS_6TensorE") &&
        find(requires_grad_, "_ZNK3c1010TensorImpl13requires_gradEv") &&
        find(grad_enabled_, "_ZN3c108GradMode10is_enabledEv") &&
        find(bump_version_, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE")) {
      locate_tensor();
    }
    const auto api_of = [](nb::handle type) {
      return nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    };
    if (offset_ && api_of(type).is(api_of(imported("torch", "Tensor")))) {
      find(view_, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor");
    }
  }

  // This is the exchange API's view without its conversions. If it fails, that API words the error.
  bool view(nb::handle tensor, dlpack::Tensor& out) const try {
    if (view_) view_(tensor_in(tensor), &out);
    return view_;
  } catch (const std::exception&) {
    return false;
  }

  bool is_negated(nb::handle tensor) const {
    return offset_ ? is_neg_(tensor_in(tensor)) : nb::cast<bool>(tensor.attr("is_neg")());
  }

  // A view of a freed storage, as FSDP leaves, has its offset for an address. Only one that low is
  // worth asking about.
  static bool is_freed(nb::handle tensor, const void* data) {
    if (!data || reinterpret_cast<uintptr_t>(data) >> 33) return false;
    return nb::cast<uintptr_t>(tensor.attr("untyped_storage")().attr("data_ptr")()) == 0;
  }

  // If this or the next is true, artifact_loader.runtime.autograd must see the call.
  bool may_need_gradient(nb::handle tensor) const {
    return !offset_ || (requires_grad_(*tensor_in(tensor)) && grad_enabled_());
  }

  bool in_forward_mode() const {
    PyObject* level = PyDict_GetItemWithError(forward_ad_.ptr(), level_name_.ptr());
    return !no_level_.is(level);
  }

  void bump_version(nb::handle tensor) const {
    if (!is_inference_(tensor_in(tensor))) bump_version_(tensor_in(tensor));
  }

 private:
  using Tensor = void*;  // An at::Tensor is one pointer, to its TensorImpl.

  // No layout is assumed: two samples show where a Python tensor holds the pointer that it reports.
  void locate_tensor() {
    const nb::object samples = imported("artifact_loader.runtime.autograd", "samples")();
    const auto holds = [&](nb::handle sample) {
      return *tensor_in(sample[0]) == reinterpret_cast<void*>(nb::cast<uintptr_t>(sample[1]));
    };
    const size_t size = nb::cast<size_t>(imported("torch", "Tensor").attr("__basicsize__"));
    for (offset_ = sizeof(PyObject); offset_ + sizeof(Tensor) <= size; offset_ += sizeof(Tensor)) {
      if (holds(samples[0]) && holds(samples[1])) return;
    }
    offset_ = 0;
  }

  const Tensor* tensor_in(nb::handle object) const {
    return reinterpret_cast<const Tensor*>(reinterpret_cast<const char*>(object.ptr()) + offset_);
  }

  size_t offset_ = 0;
  bool (*is_neg_)(const Tensor*), (*is_inference_)(const Tensor*);
  bool (*requires_grad_)(const void* impl), (*grad_enabled_)();
  void (*bump_version_)(const Tensor*);
  void (*view_)(const Tensor*, dlpack::Tensor*) = nullptr;
  nb::object forward_ad_ = imported("torch.autograd.forward_ad", "__dict__");
  nb::object level_name_ = nb::steal(PyUnicode_InternFromString("_current_level"));
  nb::object no_level_ = nb::int_(-1);  // Python keeps one object for each small integer.
};

}  // namespace artifact_loader::python
