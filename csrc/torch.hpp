// What DLPack does not tell of a torch tensor: lazy negation, and its place in autograd.
#pragma once

#include "python.hpp"

namespace artifact_loader::python {

// It calls only torch's built-in functions, so a warm call runs no Python code.
class Torch {
 public:
  struct Flags {
    bool negated, requires_grad;
  };

  // While this lives, no subclass or mode intercepts what the runner asks of a tensor.
  class Unobserved {
   public:
    Unobserved(const Torch& torch, bool has_subclass) {
      if (!has_subclass && !is_true(torch.mode_enabled_)) return;
      guard_ = torch.disable_overrides_();
      guard_.attr("__enter__")();
    }
    ~Unobserved() {
      if (guard_) Py_XDECREF(PyObject_CallMethod(guard_.ptr(), "__exit__", nullptr));
    }

   private:
    nb::object guard_;
  };

  // `framework` is an artifact_loader.runtime.frameworks.Torch.
  explicit Torch(nb::handle framework) {
    const nb::object core = imported("torch", "_C");
    cdata_ = imported("torch", "Tensor").attr("_cdata");
    mode_enabled_ = core.attr("_is_torch_function_mode_enabled");
    disable_overrides_ = core.attr("DisableTorchFunction");
    grad_enabled_ = core.attr("is_grad_enabled");
    increment_versions_ = framework.attr("version_incrementer")();
    forward_ad_ = imported("torch.autograd.forward_ad", "__dict__");
    level_name_ = nb::steal(PyUnicode_InternFromString("_current_level"));
    // Tensor.is_neg() releases the GIL, which makes threads take turns at every argument.
    const nb::str path(core.attr("__file__"));
    if (void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
      is_neg_ = reinterpret_cast<Query>(dlsym(library, "_ZN2at6native6is_negERKNS_6TensorE"));
      requires_grad_ =
          reinterpret_cast<Query>(dlsym(library, "_ZNK3c1010TensorImpl13requires_gradEv"));
    }
  }

  Flags flags_of(nb::handle tensor) const {
    if (!is_neg_ || !requires_grad_) {
      return {is_true(tensor.attr("is_neg")), nb::cast<bool>(tensor.attr("requires_grad"))};
    }
    const nb::object address =
        nb::steal(Py_TYPE(cdata_.ptr())->tp_descr_get(cdata_.ptr(), tensor.ptr(), nullptr));
    if (!address) throw nb::python_error();
    const void* impl = PyLong_AsVoidPtr(address.ptr());  // An at::Tensor is this one pointer.
    return {is_neg_(&impl), requires_grad_(impl)};
  }

  // Whether autograd would follow a call, backward or in its forward mode.
  bool tracks(bool requires_grad) const {
    if (requires_grad && is_true(grad_enabled_)) return true;
    PyObject* level = PyDict_GetItem(forward_ad_.ptr(), level_name_.ptr());
    return level && PyLong_AsLong(level) >= 0;
  }

  void increment_versions(nb::handle tensors) const {
    if (!nb::steal(PyObject_CallOneArg(increment_versions_.ptr(), tensors.ptr()))) {
      throw nb::python_error();
    }
  }

 private:
  using Query = bool (*)(const void*);

  static bool is_true(nb::handle function) {
    const nb::object result = nb::steal(PyObject_CallNoArgs(function.ptr()));
    if (!result) throw nb::python_error();
    return result.is(Py_True);
  }

  nb::object cdata_, mode_enabled_, disable_overrides_, grad_enabled_, increment_versions_;
  nb::object forward_ad_, level_name_;
  Query is_neg_ = nullptr, requires_grad_ = nullptr;
};

}  // namespace artifact_loader::python
