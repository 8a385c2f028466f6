// The extension artifact_loader.runtime._runner. Importing it touches no driver.

#include "python.hpp"

namespace artifact_loader::python::triton {
void bind(nb::module_ module);
}

NB_MODULE(_runner, module) {
  using namespace artifact_loader;
  using namespace artifact_loader::python;

  nb::set_leak_warnings(false);  // Kernels that live until exit are no leak.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      set_launch_error(error.what());
    }
  });
  bind_calls(module);
  bind_raw_kernel(module);
  bind_devices(module);
  triton::bind(module.def_submodule("triton"));
  module.def("use_graphs", [](bool enabled) { return GraphCache::enabled.exchange(enabled); });
}
