// The two callables that take tensors: one entry, and a family that picks its entry.

#include <unordered_map>

#include "arguments.hpp"
#include "artifact_loader/op.hpp"

namespace artifact_loader::python {
namespace {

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

  void run(Arguments& arguments) {
    if (arguments.device.device_type != device_type) {
      fail("the tensors are on another maker's GPU than this entry was built for");
    }
    const DeviceScope scope(backend_for(device_type), arguments.device.device_id);
    arguments.use_loader(loader);
    op.run(arguments.call, scope, arguments.stream, arguments);
  }

  template <typename Visit>
  void each_reference(Visit visit) {
    visit(loader);
  }

  Op op;
  Keywords keywords;
  nb::object loader;
  int device_type;
};

// Remembers the entry for each device, set of column values and outcome of the guards. Sizes count
// only through the guards, so calls whose shapes keep changing still hit. The GIL guards the cache.
class Dispatcher {
 public:
  // `choose(device_type, device, values)` takes columns and sizes as integers, by name.
  Dispatcher(std::string_view call_plan, std::string_view guard_plan, nb::object convert,
             nb::object choose)
      : signature_(call_plan),
        guards_(signature_, guard_plan),
        keywords(signature_, std::move(convert)),
        choose_(std::move(choose)) {
    for (const Variable& variable : signature_.variables) {
      if (variable.is_column) columns_.push_back(&variable);
    }
  }

  const Signature& signature() const { return signature_; }

  void run(Arguments& arguments) {
    arguments.call.finish();
    const auto [device_type, device] = arguments.device;
    const DeviceScope scope(backend_for(device_type), device);
    const nb::object held = find(arguments);  // Another thread may empty the cache meanwhile.
    Kernel& kernel = *nb::inst_ptr<Kernel>(held);
    arguments.use_loader(kernel.loader);
    kernel.op.launch(arguments.call, scope, arguments.stream, arguments);
  }

  template <typename Visit>
  void each_reference(Visit visit) {
    visit(choose_);
    for (auto& item : cache_) visit(item.second.kernel);
  }

 private:
  static constexpr size_t kMaxCached = 1 << 16;

  struct Cached {
    std::string key;
    nb::object kernel;
  };

  nb::object find(const Arguments& arguments) {
    const Value* slots = arguments.call.slots();
    const size_t length = 2 + 2 * columns_.size() + guards_.word_count();
    Scratch<int64_t, 128> key(length);
    int64_t* word = key.data();
    *word++ = arguments.device.device_type;
    *word++ = arguments.device.device_id;
    for (const Variable* column : columns_) {
      *word++ = slots[column->value].bits;
      *word++ = static_cast<int64_t>(slots[column->value].fault);
    }
    guards_.evaluate(slots, word);
    const std::string_view bytes(reinterpret_cast<const char*>(key.data()), length * sizeof *word);
    if (!last_ || last_->key != bytes) last_ = &find_or_choose(bytes, arguments);
    return last_->kernel;
  }

  const Cached& find_or_choose(std::string_view key, const Arguments& arguments) {
    const size_t hash = std::hash<std::string_view>{}(key);
    for (auto [at, end] = cache_.equal_range(hash); at != end; ++at) {
      if (at->second.key == key) return at->second;
    }
    if (cache_.size() >= kMaxCached) {
      last_ = nullptr;
      std::exchange(cache_, {});  // Freeing a kernel can run Python, so the cache is emptied first.
    }
    nb::object kernel = choose(arguments);
    return cache_.emplace(hash, Cached{std::string(key), std::move(kernel)})->second;
  }

  nb::object choose(const Arguments& arguments) const {
    const Value* slots = arguments.call.slots();
    nb::dict values;
    for (const Variable* column : columns_) {
      const Value& value = slots[column->value];
      if (value.fault != Fault::kUnset)
        values[column->name.c_str()] = value.checked(column->name).bits;
    }
    for (const Labelled& size : signature_.sizes) {
      if (slots[size.slot].fault == Fault::kNone) values[size.label.c_str()] = size.in(slots);
    }
    const nb::object callable =
        choose_(arguments.device.device_type, arguments.device.device_id, values);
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
  nb::object choose_;
  std::vector<const Variable*> columns_;
  std::unordered_multimap<size_t, Cached> cache_;
  const Cached* last_ = nullptr;
};

template <typename Callee>
PyObject* call(PyObject* self, PyObject* const* values, Py_ssize_t positional, PyObject* names) {
  Callee& callee = *nb::inst_ptr<Callee>(self);
  try {
    try {
      Arguments arguments(callee.signature());
      arguments.read(callee.keywords, values, positional, names);
      callee.run(arguments);
      arguments.keep_until_run();
      return arguments.outputs().release().ptr();
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const nb::python_error&) {
      throw;
    } catch (const std::exception& error) {
      set_launch_error(callee.signature().family + ": " + error.what());
    }
  } catch (nb::python_error& error) {
    error.restore();
  }
  return nullptr;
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
  nb::class_<Kernel>(module, "Kernel", nb::type_slots(Collected<Kernel>::slots))
      .def(nb::init<std::string_view, std::string_view, nb::object, nb::object, int>())
      .def("load", &Kernel::load)
      .def("as_function", as_function<Kernel>);
  nb::class_<Dispatcher>(module, "Dispatcher", nb::type_slots(Collected<Dispatcher>::slots))
      .def(nb::init<std::string_view, std::string_view, nb::object, nb::object>())
      .def("as_function", as_function<Dispatcher>);
}

}  // namespace artifact_loader::python
