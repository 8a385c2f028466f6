// The two callables that take tensors: one entry, and a family that picks its entry.

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "arguments.hpp"
#include "artifact_loader/op.hpp"
#include "host_function.hpp"
#include "rehearsal.hpp"

namespace artifact_loader::python {
namespace {

constexpr const char* kKernels = "artifact_loader.runtime.kernels";

// A call's arguments as Python passes them: the keywords' values follow the positional ones.
struct Passed {
  PyObject* const* values;
  size_t positional;
  PyObject* names;  // It may be null.
};

// Gives `use` the Arguments, and words the runner's errors. Returns null with an exception set.
template <typename Callee, typename Use>
PyObject* with_arguments(Callee& callee, const Passed& passed, Use use) {
  try {
    try {
      Arguments arguments(callee.signature());
      arguments.read(callee.keywords, passed.values, passed.positional, passed.names);
      return use(arguments).release().ptr();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const nb::python_error&) {
      throw;
    } catch (const KernelNotFound& error) {
      set_error(imported(kKernels, "PastEntryLimit"),
                callee.signature().family + ": " + error.what());
    } catch (const std::exception& error) {
      set_launch_error(callee.signature().family + ": " + error.what());
    }
  } catch (nb::python_error& error) {
    error.restore();
  }
  return nullptr;
}

template <typename Callee, typename Use>
nb::object with_arguments(Callee& callee, const nb::tuple& values, const nb::tuple& names,
                          Use use) {
  if (names.size() > values.size()) fail("there are more keywords than values");
  const Passed passed{&PyTuple_GET_ITEM(values.ptr(), 0), values.size() - names.size(),
                      names.ptr()};
  nb::object result = nb::steal(with_arguments(callee, passed, use));
  if (!result) throw nb::python_error();
  return result;
}

struct Kernel {
  Kernel(std::string_view call_plan, std::string_view launch_plan, nb::object convert,
         nb::object loader, int device_type)
      : op(call_plan, launch_plan),
        keywords(op.signature(), std::move(convert)),
        loader(std::move(loader)),
        device_type(device_type) {}

  const Signature& signature() const { return op.signature(); }

  void load(int device) {
    PythonHost host(loader);
    op.load(DeviceScope(backend_for(device_type), device), host);
  }

  bool run(Arguments& arguments, const Passed&) {
    if (arguments.device.device_type != device_type) {
      fail("the tensors are on another maker's GPU than this entry was built for");
    }
    const DeviceScope scope(backend_for(device_type), arguments.device.device_id);
    op.check(arguments.call);
    launch(arguments, scope);
    return true;
  }

  void launch(Arguments& arguments, const DeviceScope& scope) {
    if (on_host) return on_host->call(op, arguments, scope);
    arguments.use_loader(loader);
    op.launch(arguments.call, scope, arguments.stream, arguments);
  }

  void use_host_function(std::string name, const HostFunction::Addresses& addresses,
                         const HostFunction::Params& params) {
    on_host.emplace(std::move(name), addresses, params);
  }

  nb::object rehearse(Rehearsal::Limits limits, const nb::tuple& values, const nb::tuple& names) {
    return with_arguments(*this, values, names, [&](Arguments& arguments) {
      Rehearsal rehearsal(backend_for(device_type), op, limits);
      op.run(arguments.call, DeviceScope(rehearsal, arguments.device.device_id), nullptr,
             rehearsal);
      return nb::make_tuple(rehearsal.launches, rehearsal.maps);
    });
  }

  template <typename Visit>
  void each_reference(Visit visit) {
    visit(loader);
  }

  Op op;
  Keywords keywords;
  nb::object loader;
  int device_type;
  std::optional<HostFunction> on_host;
};

// Remembers the entry, or the miss, for each device, set of column values and outcome of the
// guards. Sizes count only through the guards, so calls whose shapes keep changing still hit. The
// GIL guards the cache.
class Dispatcher {
 public:
  // `choose(device_type, device, values)` takes columns and sizes as integers, by name. `observe`
  // is given the arguments of each call for which an entry was chosen.
  Dispatcher(std::string_view call_plan, std::string_view guard_plan, nb::object convert,
             nb::object choose, nb::object observe)
      : signature_(call_plan),
        guards_(signature_, guard_plan),
        keywords(signature_, std::move(convert)),
        choose_(std::move(choose)),
        observe_(std::move(observe)) {
    for (const Variable& variable : signature_.variables) {
      if (variable.is_column)
        columns_.push_back({variable.value, variable.name, nb::cast(variable.name)});
    }
    for (const Labelled& size : signature_.sizes)
      sizes_.push_back({size.slot, size.label, nb::cast(size.label)});
  }

  const Signature& signature() const { return signature_; }

  // A known miss returns false with its exception set, since a C++ throw takes microseconds.
  bool run(Arguments& arguments, const Passed& passed) {
    arguments.call.finish();
    const auto [device_type, device] = arguments.device;
    const DeviceScope scope(backend_for(device_type), device);
    const nb::object held =
        find(arguments, passed);  // Another thread may empty the cache meanwhile.
    if (held.is_none()) {
      static LazyImport miss(kKernels, "RepeatedMiss");
      const nb::object error = miss.get()(choose_, device_type, device, values_of(arguments));
      PyErr_SetObject(miss.get().ptr(), error.ptr());
      return false;
    }
    nb::inst_ptr<Kernel>(held)->launch(arguments, scope);
    return true;
  }

  // What `choose` would be given for a call.
  nb::object request(const nb::tuple& values, const nb::tuple& names) {
    return with_arguments(*this, values, names, [&](Arguments& arguments) {
      arguments.call.finish();
      const auto [device_type, device] = arguments.device;
      return nb::make_tuple(device_type, device, values_of(arguments));
    });
  }

  template <typename Visit>
  void each_reference(Visit visit) {
    visit(choose_);
    visit(observe_);
    for (auto& item : cache_) visit(item.second.kernel);
  }

 private:
  static constexpr size_t kMaxCached = 1 << 16, kFewGuardWords = 8;

  struct Named {
    Slot slot;
    std::string text;
    nb::object name;
  };

  struct Cached {
    std::string key;
    nb::object kernel;  // It is None for a miss.
  };

  class Key {
   public:
    Key(const Arguments& arguments, const std::vector<Named>& columns, bool by_sizes, size_t more)
        : count_(3 + 2 * columns.size() + more), words_(count_), rest(words_.data()) {
      *rest++ = arguments.device.device_type;
      *rest++ = arguments.device.device_id;
      *rest++ = by_sizes;
      add(arguments, columns);
    }

    void add(const Arguments& arguments, const std::vector<Named>& values) {
      for (const Named& named : values) {
        *rest++ = arguments.call.slots()[named.slot].bits;
        *rest++ = static_cast<int64_t>(arguments.call.slots()[named.slot].fault);
      }
    }

    std::string_view bytes() const {
      return {reinterpret_cast<const char*>(words_.data()), count_ * sizeof *rest};
    }

   private:
    size_t count_;
    Scratch<int64_t, 128> words_;

   public:
    int64_t* rest;
  };

  // Where the guards have many terms, sizes that were seen before skip them all.
  nb::object find(const Arguments& arguments, const Passed& passed) {
    if (guards_.word_count() <= kFewGuardWords) return find_by_guards(arguments, passed);
    Key key(arguments, columns_, true, 2 * sizes_.size());
    key.add(arguments, sizes_);
    if (const Cached* cached = look_up(key.bytes())) return cached->kernel;
    return remember(key.bytes(), find_by_guards(arguments, passed));
  }

  nb::object find_by_guards(const Arguments& arguments, const Passed& passed) {
    Key key(arguments, columns_, false, guards_.word_count());
    guards_.evaluate(arguments.call.slots(), key.rest);
    if (const Cached* cached = look_up(key.bytes())) return cached->kernel;
    nb::object kernel;
    try {
      kernel = remember(key.bytes(), choose(arguments));
    } catch (const nb::python_error& error) {
      if (error.matches(imported("kernel_meta.errors", "KernelNotFound"))) {
        remember(key.bytes(), nb::none());
      }
      throw;
    }
    if (!nb::steal(
            PyObject_Vectorcall(observe_.ptr(), passed.values, passed.positional, passed.names))) {
      throw nb::python_error();
    }
    return kernel;
  }

  const Cached* look_up(std::string_view key) {
    if (last_ && last_->key == key) return last_;
    for (auto [at, end] = cache_.equal_range(std::hash<std::string_view>{}(key)); at != end; ++at) {
      if (at->second.key == key) return last_ = &at->second;
    }
    return nullptr;
  }

  nb::object remember(std::string_view key, nb::object kernel) {
    if (cache_.size() >= kMaxCached) {
      last_ = nullptr;
      std::exchange(cache_, {});  // Freeing a kernel can run Python, so the cache is emptied first.
    }
    cache_.emplace(std::hash<std::string_view>{}(key), Cached{std::string(key), kernel});
    return kernel;
  }

  nb::dict values_of(const Arguments& arguments) const {
    const Value* slots = arguments.call.slots();
    nb::dict values;
    for (const auto& [slot, text, name] : columns_) {
      if (slots[slot].fault != Fault::kUnset) values[name] = slots[slot].checked(text).bits;
    }
    for (const auto& [slot, text, name] : sizes_) {
      if (slots[slot].fault == Fault::kNone) values[name] = slots[slot].bits;
    }
    return values;
  }

  nb::object choose(const Arguments& arguments) const {
    const nb::object callable =
        choose_(arguments.device.device_type, arguments.device.device_id, values_of(arguments));
    nb::object kernel = nb::getattr(callable, "__self__", nb::none());
    if (!nb::isinstance<Kernel>(kernel)) {
      fail("the entry that fits has no launch description; load it, and pass it raw parameters");
    }
    const Kernel& chosen = *nb::inst_ptr<Kernel>(kernel);
    if (chosen.signature().plan != signature_.plan ||
        chosen.device_type != arguments.device.device_type) {
      fail("the chosen entry is for another family or another maker's GPU");
    }
    return kernel;
  }

  Signature signature_;
  Guards guards_;

 public:
  Keywords keywords;

 private:
  nb::object choose_, observe_;
  std::vector<Named> columns_, sizes_;
  std::unordered_multimap<size_t, Cached> cache_;
  const Cached* last_ = nullptr;
};

template <typename Callee>
PyObject* call(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  Callee& callee = *nb::inst_ptr<Callee>(self);
  const Passed passed{values, static_cast<size_t>(positional), names};
  return with_arguments(callee, passed, [&](Arguments& arguments) {
    if (!callee.run(arguments, passed)) return nb::object();
    arguments.keep_until_run();
    return arguments.outputs();
  });
}

// A built-in function is the cheapest thing that Python can call, and binds to no instance.
template <typename Callee>
nb::object as_function(nb::pointer_and_handle<Callee> self) {
  static PyMethodDef definition{
      "launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call<Callee>)),
      METH_FASTCALL | METH_KEYWORDS, "Check the arguments and launch."};
  return nb::steal(PyCFunction_New(&definition, self.h.ptr()));
}

}  // namespace

void bind_calls(nb::module_& module) {
  module.attr("REHEARSED_ADDRESS") = kRehearsedAddress;
  nb::class_<Kernel>(module, "Kernel", nb::type_slots(Collected<Kernel>::slots))
      .def(nb::init<std::string_view, std::string_view, nb::object, nb::object, int>())
      .def("load", &Kernel::load)
      .def("use_host_function", &Kernel::use_host_function)
      .def("rehearse", &Kernel::rehearse)
      .def("as_function", as_function<Kernel>);
  nb::class_<Dispatcher>(module, "Dispatcher", nb::type_slots(Collected<Dispatcher>::slots))
      .def(nb::init<std::string_view, std::string_view, nb::object, nb::object, nb::object>())
      .def("request", &Dispatcher::request)
      .def("as_function", as_function<Dispatcher>);
}

}  // namespace artifact_loader::python
