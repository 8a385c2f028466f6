// A kernel with no launch description, launched from the bytes of its parameters.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "python.hpp"

namespace artifact_loader::python {
namespace {

using Sizes = std::array<int64_t, 3>;

int64_t read_integer(nb::handle value, const char* what) {
  const int64_t integer = PyLong_AsLongLong(value.ptr());
  if (integer == -1 && PyErr_Occurred()) fail_from(nb::python_error(), what, " must hold integers");
  return integer;
}

Sizes read_sizes(nb::handle value, const char* what) {
  Sizes sizes{1, 1, 1};
  if (!nb::isinstance<nb::tuple>(value) && !nb::isinstance<nb::list>(value)) {
    sizes[0] = read_integer(value, what);
    return sizes;
  }
  const nb::tuple items(value);
  if (items.size() < 1 || items.size() > 3) fail(what, " takes 1 to 3 sizes, not ", items.size());
  for (size_t at = 0; at < items.size(); ++at) sizes[at] = read_integer(items[at], what);
  return sizes;
}

// The current stream of torch or CuPy, whichever is imported and is not on its default stream.
Stream current_stream(int device) {
  struct Framework {
    const char* name;
    nb::handle key, module, current_stream;  // These are never freed.
  };
  static Framework frameworks[] = {{"torch", {}, {}, {}}, {"cupy", {}, {}, {}}};
  uintptr_t found = 0;
  for (Framework& framework : frameworks) {
    if (!framework.key) framework.key = nb::str(framework.name).release();
    const nb::handle module = PyDict_GetItem(PyImport_GetModuleDict(), framework.key.ptr());
    if (!module || module.is_none()) continue;
    if (!module.is(framework.module)) {
      module.inc_ref();
      const nb::object find = imported("artifact_loader.runtime.frameworks", "stream_getter");
      framework.current_stream = find(framework.key).release();
      framework.module = module;
    }
    const auto stream = nb::cast<uintptr_t>(framework.current_stream(device));
    if (stream && found && stream != found) {
      fail("torch and CuPy have different current streams; choose one with stream=");
    }
    if (stream) found = stream;
  }
  return reinterpret_cast<Stream>(found);
}

class RawKernel {
 public:
  RawKernel(const std::string& symbol, std::optional<std::vector<size_t>> params, int64_t threads,
            int64_t shared_bytes, nb::handle cluster, nb::object loader, int device_type)
      : loaded_({{symbol, std::move(params)}}),
        defaults_{{}, {threads, 1, 1}, {}, shared_bytes, false, false},
        loader_(std::move(loader)),
        device_type_(device_type) {
    if (nb::len(cluster) > 0) defaults_.cluster = read_sizes(cluster, "cluster");
  }

  void load(int device) {
    PythonHost host(loader_);
    loaded_.in(DeviceScope(backend_for(device_type_), device), host);
  }

  void launch(const nb::args& params, nb::handle grid, nb::handle block, nb::handle shared_bytes,
              nb::handle cluster, nb::handle stream, bool cooperative, bool programmatic) {
    if (grid.is_none()) {
      fail(symbol(), " has no launch description: pass the bytes of its parameters, and grid=");
    }
    Geometry geometry = defaults_;
    geometry.grid = read_sizes(grid, "grid");
    if (!block.is_none()) geometry.block = read_sizes(block, "block");
    if (!cluster.is_none()) geometry.cluster = read_sizes(cluster, "cluster");
    if (!shared_bytes.is_none()) geometry.shared_bytes = read_integer(shared_bytes, "shared_bytes");
    geometry.cooperative = cooperative;
    geometry.programmatic = programmatic;

    Backend& backend = backend_for(device_type_);
    const DeviceScope scope(backend, backend.current_device());
    PythonHost host(loader_);
    Instance& instance = loaded_.in(scope, host);
    std::string bytes;
    std::vector<void*> pointers = gather(params, instance.functions[0], bytes);
    Batch batch;
    Launch* launch = loaded_.add(batch, instance, 0, geometry);
    if (!launch) return;
    launch->params = pointers.data();
    launch->param_bytes = bytes;
    instance.submit(backend, batch,
                    stream.is_none() ? current_stream(scope.device) : read_stream(stream), host);
  }

  template <typename Visit>
  void each_reference(Visit visit) {
    visit(loader_);
  }

 private:
  const std::string& symbol() const { return loaded_.kernel(0).symbol; }

  // Takes one buffer for each parameter, or one that holds them all with no gaps.
  std::vector<void*> gather(const nb::args& params, const Function& function,
                            std::string& bytes) const {
    if (!function.params) fail("the sizes of the parameters of ", symbol(), " are not known");
    const std::vector<size_t>& wanted = *function.params;
    const size_t total = std::accumulate(wanted.begin(), wanted.end(), size_t{0});
    std::vector<size_t> given;
    given.reserve(params.size());
    for (nb::handle param : params) {
      Py_buffer view;
      if (PyObject_GetBuffer(param.ptr(), &view, PyBUF_SIMPLE) != 0) {
        fail_from(nb::python_error(), "parameter ", given.size(), " of ", symbol(),
                  " must be bytes");
      }
      const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
      bytes.append(static_cast<const char*>(view.buf), view.len);
      given.push_back(view.len);
    }
    if (given != wanted && (given.size() != 1 || given[0] != total)) {
      fail(symbol(), " takes parameters of ", LoadedKernels::sizes_text(wanted),
           " bytes, but was given ", LoadedKernels::sizes_text(given));
    }
    std::vector<void*> pointers;
    pointers.reserve(wanted.size());
    char* next = bytes.data();
    for (size_t size : wanted) pointers.push_back(std::exchange(next, next + size));
    return pointers;
  }

  LoadedKernels loaded_;
  Geometry defaults_;
  nb::object loader_;
  int device_type_;
};

}  // namespace

void bind_raw_kernel(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<RawKernel>(module, "RawKernel", nb::type_slots(Collected<RawKernel>::slots))
      .def(nb::init<const std::string&, std::optional<std::vector<size_t>>, int64_t, int64_t,
                    nb::handle, nb::object, int>(),
           "symbol"_a, "params"_a.none(), "threads"_a, "shared_bytes"_a, "cluster"_a, "loader"_a,
           "device_type"_a)
      .def("load", &RawKernel::load)
      .def("__call__", &RawKernel::launch, "params"_a, "grid"_a = nb::none(),
           "block"_a = nb::none(), "shared_bytes"_a = nb::none(), "cluster"_a = nb::none(),
           "stream"_a = nb::none(), "cooperative"_a = false, "programmatic"_a = false);
}

}  // namespace artifact_loader::python
