// The arguments of a Triton call, and a fingerprint of all in them that can choose a kernel.
#pragma once

#include <algorithm>

#include "../producers.hpp"
#include "kernel.hpp"

namespace artifact_loader::python::triton {

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// Null if the key is absent.
inline PyObject* lookup(nb::handle dict, nb::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw nb::python_error();
  return value;
}

inline void assign(nb::handle dict, nb::handle key, nb::handle value) {
  if (PyDict_SetItem(dict.ptr(), key.ptr(), value.ptr())) throw nb::python_error();
}

struct Arguments {
  Arguments(PyObject* const* positional, size_t count) : positional(positional), count(count) {
    keywords.reserve(32);
  }

  void add(nb::handle name, nb::handle value) {
    keywords.emplace_back(nb::borrow(name), nb::borrow(value));
  }

  void add_all(nb::handle dict) {
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &name, &value);) add(name, value);
  }

  nb::object positional_tuple() const {
    nb::object tuple = checked(PyTuple_New(count));
    for (size_t at = 0; at < count; ++at) {
      PyTuple_SET_ITEM(tuple.ptr(), at, Py_NewRef(positional[at]));
    }
    return tuple;
  }

  nb::dict keyword_dict() const {
    nb::dict dict;
    for (const auto& [name, value] : keywords) {
      if (lookup(dict, name)) {
        PyErr_Format(PyExc_TypeError, "got multiple values for keyword argument %R", name.ptr());
        throw nb::python_error();
      }
      assign(dict, name, value);
    }
    return dict;
  }

  // Every argument by its name, as heuristics and hooks are given them.
  nb::dict named(nb::handle names) const {
    nb::dict dict;
    size_t at = 0;
    for (nb::handle name : names) {
      if (at == count) break;
      assign(dict, name, positional[at++]);
    }
    for (const auto& [name, value] : keywords) assign(dict, name, value);
    return dict;
  }

  PyObject* const* positional;
  size_t count;
  std::vector<std::pair<nb::object, nb::object>> keywords;
};

// Which types are tensors that can be read through DLPack's C exchange API.
class TensorTypes {
 public:
  explicit TensorTypes(nb::object is_plain) : is_plain_(std::move(is_plain)) {}

  const dlpack::ExchangeApi* api_of(nb::handle type) {
    for (const auto& [known, api] : types_) {
      if (known.is(type)) return api;
    }
    const dlpack::ExchangeApi* api = exchange_api_of(type);
    if (api && !nb::cast<bool>(is_plain_(type))) api = nullptr;
    if (types_.size() < kMaxTypes) types_.emplace_back(nb::borrow(type), api);
    return api;
  }

 private:
  static constexpr size_t kMaxTypes = 64;

  nb::object is_plain_;
  std::vector<std::pair<nb::object, const dlpack::ExchangeApi*>> types_;
};

// Two calls with one fingerprint get the same kernel from Triton. It tells apart more than Triton
// does, so it needs to know nothing of annotations or of `do_not_specialize`.
class Fingerprint {
 public:
  // `tokens` numbers the objects that have no bytes of their own.
  Fingerprint(TensorTypes& tensor_types, nb::handle tokens)
      : tensor_types_(tensor_types), tokens_(tokens) {
    bytes_.reserve(256);
    addresses.reserve(16);
  }

  template <typename T>
  void put(char kind, T value) {
    bytes_.push_back(kind);
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  // For an argument whose value is compiled in.
  void add_value(PyObject* value) {
    int overflow = 0;
    if (add_singleton(value, true)) return;
    if (PyLong_CheckExact(value)) {
      const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
      if (!overflow) return put('i', number);
    }
    if (PyFloat_CheckExact(value)) return put('f', PyFloat_AS_DOUBLE(value));
    if (PyTuple_Check(value)) return add_tuple(value, &Fingerprint::add_value);
    add_object(Py_TYPE(value), value);
  }

  // For an argument that is passed at run time.
  void add_type(PyObject* value) {
    int overflow = 0;
    if (add_singleton(value, false)) return;
    if (PyLong_CheckExact(value)) {
      const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
      const bool is_wide = number != static_cast<int32_t>(number);
      if (!overflow)
        return bytes_.push_back(number == 1 ? '1' : "nNwW"[2 * is_wide + !(number % 16)]);
    }
    if (PyFloat_CheckExact(value)) return bytes_.push_back('r');
    if (PyTuple_Check(value)) return add_tuple(value, &Fingerprint::add_type);
    if (add_tensor(value)) return;
    is_exact = false;
    add_object(Py_TYPE(value), nb::getattr(value, "dtype", nb::none()));
  }

  nb::bytes key() const { return nb::bytes(bytes_.data(), bytes_.size()); }

  bool is_exact = true;  // False if an argument was told by its type alone.
  bool is_hashable = true;
  const dlpack::ExchangeApi* api = nullptr;
  int device = -1;
  std::vector<Address> addresses;

 private:
  bool add_singleton(PyObject* value, bool by_value) {
    if (value != Py_None && !PyBool_Check(value)) return false;
    bytes_.push_back(value == Py_None ? '0' : by_value && value == Py_True ? 'B' : 'b');
    return true;
  }

  void add_tuple(PyObject* tuple, void (Fingerprint::*add)(PyObject*)) {
    if (!PyTuple_CheckExact(tuple)) add_object(Py_TYPE(tuple), Py_None);
    put('(', PyTuple_GET_SIZE(tuple));
    for (nb::handle item : nb::borrow<nb::tuple>(tuple)) (this->*add)(item.ptr());
  }

  void add_object(PyTypeObject* type, nb::handle value) {
    static uint64_t next_token = 0;
    const nb::tuple key = nb::make_tuple(nb::handle(type), value);
    if (PyObject* token = PyDict_GetItemWithError(tokens_.ptr(), key.ptr())) {
      put('o', nb::cast<uint64_t>(nb::handle(token)));
    } else if (PyErr_Occurred()) {
      PyErr_Clear();
      is_hashable = false;
    } else {
      const uint64_t fresh = next_token++;
      assign(tokens_, key, nb::int_(fresh));
      put('o', fresh);
    }
  }

  bool add_tensor(PyObject* value) {
    const dlpack::ExchangeApi* own_api = tensor_types_.api_of(nb::handle(value).type());
    dlpack::Tensor tensor;
    if (!own_api) return false;
    if (own_api->dltensor_from_py_object_no_sync(value, &tensor) != 0) {
      PyErr_Clear();
      return false;
    }
    const auto [kind, number] = tensor.device;
    if (kind != dlpack::kCuda || (api && number != device)) return false;
    if (!api) put('d', static_cast<uint16_t>(number));
    api = own_api;
    device = number;
    const auto address = reinterpret_cast<uintptr_t>(data_of(tensor));
    addresses.push_back({value, address});
    put(address % 16 ? 't' : 'T', tensor.dtype);
    return true;
  }

  TensorTypes& tensor_types_;
  nb::handle tokens_;
  std::string bytes_;
};

}  // namespace artifact_loader::python::triton
