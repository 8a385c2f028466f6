// `kernel[grid](...)` for calls like those that Python has already served.
//
// Each of Triton's three layers, Heuristics, Autotuner and JITFunction, has its own function here.
// A layer that meets something new asks Python, and remembers the answer under the fingerprint.

#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"

namespace artifact_loader::python::triton {
namespace {

// Past this many, a site forgets its answers, so that a changing constant costs bounded memory.
constexpr size_t kMaxAnswers = 4096;

nb::object interned(const char* text) { return checked(PyUnicode_InternFromString(text)); }

// A list of (holder, name, value). It holds while each holder's item or attribute is that value.
// An expected None stands for anything empty, such as a list of hooks.
bool holds(nb::handle watches) {
  for (nb::handle watch : nb::borrow<nb::list>(watches)) {
    PyObject* const* parts = PySequence_Fast_ITEMS(watch.ptr());
    const nb::object value = PyDict_Check(parts[0]) ? nb::borrow(lookup(parts[0], parts[1]))
                                                    : nb::getattr(parts[0], parts[1], nb::handle());
    if (value.ptr() == parts[2]) continue;
    if (parts[2] != Py_None || !value || !PyList_CheckExact(value.ptr()) || nb::len(value)) {
      return false;
    }
  }
  return true;
}

// What is known of one JITFunction or Autotuner.
struct Site {
  static constexpr int kGrid = -1, kWarmup = -2;

  // `by_value` has a byte for each parameter: whether its value matters, or only its type.
  Site(nb::handle kernel, nb::dict parameters, std::string by_value, nb::list watches)
      : owner(kernel.ptr()),
        by_value(std::move(by_value)),
        parameters(std::move(parameters)),
        watches(std::move(watches)) {
    int place = 0;
    for (nb::handle name : this->parameters) assign(places, name, nb::int_(place++));
    assign(places, interned("grid"), nb::int_(kGrid));
    assign(places, interned("warmup"), nb::int_(kWarmup));
  }

  // Options take the places after the parameters.
  int place_of(nb::handle name) {
    if (PyObject* place = lookup(places, name)) return PyLong_AsLong(place);
    const int place = nb::len(places);
    assign(places, name, nb::int_(place));
    return place;
  }

  // Calls `bind(place, value)` for each argument.
  template <typename Bind>
  void read(const Arguments& arguments, Fingerprint& fingerprint, Bind bind) {
    const auto add = [&](int place, PyObject* value) {
      bind(place, value);
      if (place < 0) return;
      const bool is_constant = static_cast<size_t>(place) >= by_value.size() || by_value[place];
      is_constant ? fingerprint.add_value(value) : fingerprint.add_type(value);
    };
    for (size_t at = 0; at < arguments.count; ++at) add(at, arguments.positional[at]);
    for (const auto& [name, value] : arguments.keywords) {
      const int place = place_of(name);
      fingerprint.put('=', static_cast<int16_t>(place));
      add(place, value.ptr());
    }
  }

  void remember(nb::handle key, nb::handle answer) {
    if (nb::len(answers) >= kMaxAnswers) PyDict_Clear(answers.ptr());
    assign(answers, key, answer);
  }

  // A forgotten token is never given out again, so the answers under it are only out of reach.
  void trim() {
    if (nb::len(tokens) >= kMaxAnswers) PyDict_Clear(tokens.ptr());
  }

  template <typename Visit>
  void each_reference(Visit visit) {
    for (nb::object* held : {&parameters, &watches, &places, &tokens, &answers}) visit(*held);
  }

  const PyObject* owner;  // A copy of a kernel shares its attributes, but must not share this.
  std::string by_value;
  nb::object parameters;  // Their names and defaults, in order.
  nb::object watches;
  nb::object places = nb::dict(), tokens = nb::dict(), answers = nb::dict();
};

Grid read_grid(nb::handle sizes) {
  Grid grid{1, 1, 1};
  const size_t count = std::clamp<size_t>(nb::len(sizes), 1, 3);
  for (size_t at = 0; at < count; ++at) {
    grid[at] = PyLong_AsLongLong(checked(PySequence_GetItem(sizes.ptr(), at)).ptr());
    if (grid[at] == -1 && PyErr_Occurred()) throw nb::python_error();
  }
  return grid;
}

// It lasts as long as the process. `python` is artifact_loader.triton.serving.Server.
class Launcher {
 public:
  Launcher(nb::object python, nb::object function_run, nb::object tuner_run,
           nb::object heuristics_run, nb::object config_type)
      : python_(python),
        function_run_(std::move(function_run)),
        tuner_run_(std::move(tuner_run)),
        heuristics_run_(std::move(heuristics_run)),
        config_type_(std::move(config_type)),
        tensor_types_(python.attr("is_plain_tensor")) {}

  // A subclass or an instance may have a `run` of its own, which is then called as it is.
  nb::object run(nb::handle kernel, Arguments& arguments) {
    const nb::object method = nb::getattr(kernel, run_);
    if (PyMethod_Check(method.ptr()) && PyMethod_GET_SELF(method.ptr()) == kernel.ptr()) {
      const nb::handle function = PyMethod_GET_FUNCTION(method.ptr());
      if (function.is(function_run_)) return run_function(kernel, arguments);
      if (function.is(tuner_run_)) return run_tuner(kernel, arguments);
      if (function.is(heuristics_run_)) return run_heuristics(kernel, arguments);
      if (const nb::object config = known_config(kernel, function, arguments)) {
        return run_config(kernel, config, arguments);
      }
    }
    return checked(PyObject_Call(method.ptr(), arguments.positional_tuple().ptr(),
                                 arguments.keyword_dict().ptr()));
  }

  nb::object run_with_grid(nb::handle kernel, nb::handle grid, PyObject* const* values,
                           size_t count, PyObject* names) {
    Arguments arguments(values, count);
    arguments.add(grid_, grid);
    arguments.add(warmup_, Py_False);
    for (Py_ssize_t at = 0; names && at < PyTuple_GET_SIZE(names); ++at) {
      arguments.add(PyTuple_GET_ITEM(names, at), values[count + at]);
    }
    return run(kernel, arguments);
  }

  nb::object run_function(nb::handle function, Arguments& arguments) {
    const nb::object held = site_of(function);
    if (held.is_none()) return ask("launch", function, arguments);
    Site& site = *nb::inst_ptr<Site>(held);
    const size_t count = site.by_value.size();
    Scratch<PyObject*, 64> values(count);
    PyObject *name, *grid = nullptr, *warmup = nullptr;
    Py_ssize_t position = 0;
    for (size_t at = 0; at < count; ++at) {
      PyDict_Next(site.parameters.ptr(), &position, &name, &values[at]);
    }
    Fingerprint fingerprint(tensor_types_, site.tokens);
    site.read(arguments, fingerprint, [&](int place, PyObject* value) {
      if (place == Site::kGrid) grid = value;
      if (place == Site::kWarmup) warmup = value;
      if (static_cast<size_t>(place) < count) values[place] = value;
    });
    site.trim();
    const bool is_plain = grid && warmup == Py_False && fingerprint.is_exact &&
                          fingerprint.is_hashable && fingerprint.api && holds(site.watches) &&
                          fingerprint.device == Cuda::get().current_device();
    if (!is_plain) return ask("launch", function, arguments);

    const nb::bytes key = fingerprint.key();
    const nb::object answer = nb::borrow(lookup(site.answers, key));
    if (!answer || !holds(PyTuple_GET_ITEM(answer.ptr(), 2))) {
      const nb::object compiled = ask("launch", function, arguments);
      const nb::object native = nb::getattr(compiled, "native", nb::none());
      if (!native.is_none() && nb::cast<Kernel&>(native).device == fingerprint.device) {
        site.remember(key, nb::make_tuple(compiled, native, compiled.attr("watches")));
      }
      return compiled;
    }

    Stream stream = nullptr;
    if (fingerprint.api->current_work_stream(dlpack::kCuda, fingerprint.device, &stream)) {
      throw nb::python_error();
    }
    nb::object bound, sizes = nb::borrow(grid);
    if (PyCallable_Check(grid)) {
      bound = bind(site, values.data());
      sizes = checked(PyObject_CallOneArg(grid, bound.ptr()));
      // Triton launches with what the function leaves in the dictionary.
      position = 0;
      for (size_t at = 0; at < count; ++at) {
        if (!PyDict_Next(bound.ptr(), &position, &name, &values[at])) fail("grid lost an argument");
      }
    }
    nb::inst_ptr<Kernel>(PyTuple_GET_ITEM(answer.ptr(), 1))
        ->launch(read_grid(sizes), stream, values.data(), count, fingerprint.addresses, 0);
    return nb::borrow(PyTuple_GET_ITEM(answer.ptr(), 0));
  }

  nb::object run_tuner(nb::handle tuner, Arguments& arguments) {
    const nb::object held = site_of(tuner);
    if (held.is_none()) return ask("tune", tuner, arguments);
    return run_config(tuner, choose(tuner, *nb::inst_ptr<Site>(held), arguments, true), arguments);
  }

 private:
  nb::object run_config(nb::handle tuner, nb::handle config, Arguments& arguments) {
    nb::setattr(tuner, best_config_, config);
    if (const nb::object hook = nb::getattr(config, pre_hook_); !hook.is_none()) {
      Arguments all = arguments;
      add_config(config, all);
      hook(all.named(nb::getattr(tuner, arg_names_)));
    }
    add_config(config, arguments);
    return run(nb::getattr(tuner, fn_), arguments);
  }

  // It is null unless `run` is an autotuner's wrapper that has nothing to do for this call.
  nb::object known_config(nb::handle kernel, nb::handle run, const Arguments& arguments) {
    const nb::tuple key = nb::make_tuple(kernel.type(), run);
    if (!lookup(wrappers_, key)) assign(wrappers_, key, ask("wrapper", kernel, {nullptr, 0}));
    const nb::handle watches = lookup(wrappers_, key);
    if (watches.is_none() || !holds(watches)) return {};
    const nb::object site = site_of(kernel);
    return site.is_none() ? nb::object()
                          : choose(kernel, *nb::inst_ptr<Site>(site), arguments, false);
  }

  nb::object ask(const char* method, nb::handle kernel, const Arguments& arguments) {
    return python_.attr("ask")(method, kernel, arguments.positional_tuple(),
                               arguments.keyword_dict());
  }

  // None for a kernel that only Python can run.
  nb::object site_of(nb::handle kernel) {
    const nb::object site = nb::getattr(kernel, site_, nb::handle());
    if (site && (site.is_none() || nb::cast<Site&>(site).owner == kernel.ptr())) return site;
    const nb::object made = ask("site", kernel, Arguments(nullptr, 0));
    nb::setattr(kernel, site_, made);
    return made;
  }

  static nb::object bind(const Site& site, PyObject* const* values) {
    const nb::object bound = checked(PyDict_Copy(site.parameters.ptr()));
    PyObject* name;
    for (Py_ssize_t at = 0; PyDict_Next(site.parameters.ptr(), &at, &name, nullptr);) {
      assign(bound, name, *values++);
    }
    return bound;
  }

  // An answer is (config, key, cached). It stands while the tuner's own cache has `cached` there.
  nb::object choose(nb::handle tuner, Site& site, const Arguments& arguments, bool may_ask) {
    const nb::object configs = nb::getattr(tuner, configs_);
    if (nb::len(configs) <= 1) return checked(PySequence_GetItem(configs.ptr(), 0));
    Fingerprint fingerprint(tensor_types_, site.tokens);
    site.read(arguments, fingerprint, [](int, PyObject*) {});
    site.trim();
    const nb::bytes key = fingerprint.key();
    nb::object answer = nb::borrow(fingerprint.is_hashable ? lookup(site.answers, key) : nullptr);
    const nb::object cache = nb::getattr(tuner, cache_);
    if (!answer || !PyDict_Check(cache.ptr()) ||
        lookup(cache, PyTuple_GET_ITEM(answer.ptr(), 1)) != PyTuple_GET_ITEM(answer.ptr(), 2)) {
      if (!may_ask) return {};
      answer = ask("choose", tuner, arguments);
      if (fingerprint.is_hashable) site.remember(key, answer);
    }
    return nb::borrow(PyTuple_GET_ITEM(answer.ptr(), 0));
  }

  void add_config(nb::handle config, Arguments& arguments) const {
    const nb::object constants = nb::getattr(config, kwargs_);
    bool is_plain = config.type().is(config_type_) && PyDict_CheckExact(constants.ptr());
    for (const nb::object& name : options_) is_plain = is_plain && !lookup(constants, name);
    if (!is_plain) return arguments.add_all(config.attr("all_kwargs")());
    arguments.add_all(constants);
    for (const nb::object& name : options_) {
      if (const nb::object value = nb::getattr(config, name); !value.is_none()) {
        arguments.add(name, value);
      }
    }
  }

  nb::object run_heuristics(nb::handle heuristics, Arguments& arguments) {
    const nb::dict named = arguments.named(nb::getattr(heuristics, arg_names_));
    const auto values = nb::cast<nb::dict>(nb::getattr(heuristics, values_));
    for (const auto [name, heuristic] : values) {
      const nb::object copy = checked(PyDict_Copy(named.ptr()));
      const nb::object value = checked(PyObject_CallOneArg(heuristic.ptr(), copy.ptr()));
      auto& keywords = arguments.keywords;
      auto given = keywords.end();
      if (lookup(named, name)) {
        const nb::handle wanted = name;
        given = std::find_if(keywords.begin(), given,
                             [&](const auto& keyword) { return keyword.first.equal(wanted); });
      }
      given == keywords.end() ? arguments.add(name, value) : void(given->second = value);
      assign(named, name, value);
    }
    return run(nb::getattr(heuristics, fn_), arguments);
  }

  const nb::object python_, function_run_, tuner_run_, heuristics_run_, config_type_;
  TensorTypes tensor_types_;
  const nb::dict wrappers_;
  const nb::object run_ = interned("run"), fn_ = interned("fn"), grid_ = interned("grid"),
                   warmup_ = interned("warmup"), site_ = interned("_artifact_loader_site"),
                   configs_ = interned("configs"), cache_ = interned("cache"),
                   best_config_ = interned("best_config"), pre_hook_ = interned("pre_hook"),
                   kwargs_ = interned("kwargs"), arg_names_ = interned("arg_names"),
                   values_ = interned("values");
  const nb::object options_[5] = {interned("num_warps"), interned("num_ctas"),
                                  interned("num_stages"), interned("maxnreg"),
                                  interned("ir_override")};
};

// `self` is (launcher, kernel, grid).
PyObject* call_with_grid(PyObject* self, PyObject* const* values, Py_ssize_t count,
                         PyObject* names) {
  PyObject* const* parts = PySequence_Fast_ITEMS(self);
  try {
    try {
      Launcher& launcher = *nb::inst_ptr<Launcher>(parts[0]);
      return launcher.run_with_grid(parts[1], parts[2], values, count, names).release().ptr();
    } catch (const nb::python_error&) {
      throw;
    } catch (const std::exception& error) {
      set_launch_error(error.what());
    }
  } catch (nb::python_error& error) {
    error.restore();
  }
  return nullptr;
}

template <nb::object (Launcher::*layer)(nb::handle, Arguments&)>
nb::object enter(Launcher& launcher, nb::handle kernel, nb::tuple args, nb::dict kwargs) {
  Arguments arguments(PySequence_Fast_ITEMS(args.ptr()), args.size());
  arguments.add_all(kwargs);
  return (launcher.*layer)(kernel, arguments);
}

// Dimensions are outermost first, and strides are in elements, as Triton has them.
nb::bytes encode_tensor_map(int device, uintptr_t address, std::string_view dtype,
                            const std::vector<uint64_t>& shape,
                            const std::vector<uint64_t>& strides, const std::vector<uint32_t>& box,
                            int64_t swizzle_bytes, bool fill_nan) {
  TensorMap map{};
  map.address = address;
  map.dtype = find_dtype(dtype);
  const size_t rank = map.rank = shape.size();
  if (!map.dtype || rank > kMaxTensorMapRank || strides.size() != rank || box.size() != rank) {
    fail("a tensor descriptor does not have the rank that its kernel was built for");
  }
  for (size_t axis = 0; axis < rank; ++axis) {
    map.shape[axis] = shape[rank - 1 - axis];
    map.stride_bytes[axis] = strides[rank - 1 - axis] * map.dtype->bytes;
    map.box[axis] = box[rank - 1 - axis];
  }
  map.swizzle_bytes = swizzle_bytes;
  map.l2_promotion_bytes = 128;
  map.fill_nan = fill_nan;
  alignas(kTensorMapBytes) char encoded[kTensorMapBytes];
  DeviceScope(Cuda::get(), device).backend.encode(map, "a tensor descriptor", encoded);
  return nb::bytes(encoded, sizeof encoded);
}

}  // namespace

void bind(nb::module_ module) {
  nb::class_<Kernel>(module, "Kernel", nb::type_slots(Collected<Kernel>::slots))
      .def(nb::init<const std::string&, std::string, int64_t, int64_t, int64_t, bool, bool, int,
                    nb::object, nb::object>())
      .def("load", &Kernel::load)
      .def("launch",
           [](Kernel& kernel, Grid grid, uintptr_t stream, nb::tuple values, uintptr_t scratch) {
             kernel.launch(grid, reinterpret_cast<Stream>(stream),
                           PySequence_Fast_ITEMS(values.ptr()), values.size(), {}, scratch);
           });
  nb::class_<Site>(module, "Site", nb::type_slots(Collected<Site>::slots))
      .def(nb::init<nb::handle, nb::dict, std::string, nb::list>());
  nb::class_<Launcher>(module, "Launcher")
      .def(nb::init<nb::object, nb::object, nb::object, nb::object, nb::object>(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("run_function", enter<&Launcher::run_function>)
      .def("run_tuner", enter<&Launcher::run_tuner>)
      .def(
          "with_grid",
          [](nb::pointer_and_handle<Launcher> self, nb::handle kernel, nb::handle grid) {
            static PyMethodDef definition{
                "launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_with_grid)),
                METH_FASTCALL | METH_KEYWORDS, "Launch the kernel on this grid."};
            return checked(
                PyCFunction_New(&definition, nb::make_tuple(self.h, kernel, grid).ptr()));
          },
          nb::arg(), nb::arg().none());
  module.def("holds", [](nb::list watches) { return holds(watches); });
  module.def("encode_tensor_map", encode_tensor_map);
}

}  // namespace artifact_loader::python::triton
