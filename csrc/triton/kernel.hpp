// A recorded Triton kernel: packs Python arguments as Triton's own launcher does, and launches.
#pragma once

#include <cstring>

#include "../python.hpp"
#include "artifact_loader/scratch.hpp"

namespace artifact_loader::python::triton {

using Grid = std::array<int64_t, 3>;

// A tensor whose address has been read already.
struct Address {
  PyObject* tensor;
  uintptr_t value;
};

// `types` has a letter for each argument, with tuples in brackets. They are the `struct` module's
// letters, and `E` for bf16, `T` for a tensor map and `-` for a constant, which is not passed.
class Kernel {
 public:
  Kernel(const std::string& symbol, std::string types, int64_t threads, int64_t shared_bytes,
         int64_t cluster_blocks, bool cooperative, bool programmatic, int device, nb::object loader,
         nb::object address_of)
      : device(device),
        types_(std::move(types)),
        sizes_(sizes_of(types_)),
        loaded_({{symbol, sizes_}}),
        geometry_{{}, {threads, 1, 1}, {}, shared_bytes, cooperative, programmatic},
        loader_(std::move(loader)),
        address_of_(std::move(address_of)) {
    if (cluster_blocks > 1) geometry_.cluster = {cluster_blocks, 1, 1};
    for (size_t size : sizes_) bytes_ += padded(size);
  }

  void load() {
    PythonHost host(loader_);
    loaded_.in(DeviceScope(Cuda::get(), device), host);
  }

  void launch(Grid grid, Stream stream, PyObject* const* values, size_t count,
              const std::vector<Address>& addresses, uintptr_t scratch) {
    if (std::min({grid[0], grid[1], grid[2]}) <= 0) return;
    Scratch<char, 1024> buffer(bytes_);
    Scratch<void*, 64> params(sizes_.size());
    std::memset(buffer.data(), 0, bytes_);
    Packer packer{*this, addresses, types_.c_str(), buffer.data(), params.data()};
    packer.pack_all(values, count);
    packer.put(scratch);
    packer.put(uintptr_t{0});

    Geometry geometry = geometry_;
    geometry.grid = grid;
    if (geometry.cluster[0]) geometry.grid[0] = checked_product(grid[0], geometry.cluster[0]);
    const DeviceScope scope(Cuda::get(), device);
    PythonHost host(loader_);
    Instance& instance = loaded_.in(scope, host);
    Batch batch;
    Launch* launch = loaded_.add(batch, instance, 0, geometry);
    launch->params = params.data();
    launch->param_bytes = {buffer.data(), bytes_};
    instance.submit(scope.backend, batch, stream, host);
  }

  template <typename Visit>
  void each_reference(Visit visit) {
    visit(loader_);
    visit(address_of_);
  }

  const int device;

 private:
  static size_t padded(size_t size) { return (size + 7) / 8 * 8; }

  static size_t size_of(char type) {
    if (std::strchr("bB", type)) return 1;
    if (std::strchr("hHeE", type)) return 2;
    if (std::strchr("iIf", type)) return 4;
    if (std::strchr("qQdP", type)) return 8;
    return type == 'T' ? kTensorMapBytes : 0;
  }

  static std::vector<size_t> sizes_of(const std::string& types) {
    std::vector<size_t> sizes;
    // Triton ends every parameter list with its own scratch memory and that of its profiler.
    for (char type : types + "PP") {
      if (const size_t size = size_of(type)) sizes.push_back(size);
    }
    return sizes;
  }

  struct Packer {
    const Kernel& kernel;
    const std::vector<Address>& addresses;
    const char* type;
    char* out;
    void** params;

    void pack_all(PyObject* const* values, size_t count) {
      size_t at = 0;
      for (; *type && *type != ')' && at < count; ++at) pack(*type++, values[at]);
      if (at != count || (*type && *type != ')')) {
        fail(kernel.loaded_.kernel(0).symbol, " was given the wrong number of arguments");
      }
    }

    // clang-format off
    void pack(char letter, PyObject* value) {
      switch (letter) {
        case '-': return;
        case 'P': return put(address(value));
        case 'i': return put(checked<int32_t>(value));
        case 'q': return put(checked<int64_t>(value));
        case 'h': return put(checked<int16_t>(value));
        case 'b': return put(checked<int8_t>(value));
        case 'B': return put(masked<uint8_t>(value));
        case 'H': return put(masked<uint16_t>(value));
        case 'I': return put(masked<uint32_t>(value));
        case 'Q': return put(masked<uint64_t>(value));
        case 'f': return put(static_cast<float>(real(value)));
        case 'd': return put(real(value));
        case 'E': return put_bf16(real(value));
        case 'e': return put_fp16(real(value));
        case 'T': return put_map(nb::cast<nb::bytes>(nb::handle(value)));
        default: return pack_tuple(nb::tuple(nb::handle(value)));
      }
    }
    // clang-format on

    void pack_tuple(const nb::tuple& items) {
      pack_all(PySequence_Fast_ITEMS(items.ptr()), items.size());
      ++type;
    }

    char* next(size_t size) {
      *params++ = out;
      return std::exchange(out, out + padded(size));
    }

    template <typename T>
    void put(T value) {
      std::memcpy(next(sizeof value), &value, sizeof value);
    }

    // Triton cuts the low bits off, and does not round.
    void put_bf16(float value) {
      std::memcpy(next(2), reinterpret_cast<const char*>(&value) + 2, 2);
    }

    void put_fp16(double value) {
      if (PyFloat_Pack2(value, next(2), /*little_endian=*/1)) throw nb::python_error();
    }

    void put_map(const nb::bytes& map) {
      if (map.size() != kTensorMapBytes) fail("a tensor map has ", map.size(), " bytes");
      std::memcpy(next(kTensorMapBytes), map.c_str(), kTensorMapBytes);
    }

    uintptr_t address(PyObject* value) const {
      for (const Address& known : addresses) {
        if (known.tensor == value) return known.value;
      }
      return value == Py_None ? 0 : nb::cast<uintptr_t>(kernel.address_of_(nb::handle(value)));
    }

    template <typename T>
    static T checked(PyObject* value) {
      const long long number = PyLong_AsLongLong(value);
      if (number == -1 && PyErr_Occurred()) throw nb::python_error();
      if (number != static_cast<T>(number)) {
        PyErr_Format(PyExc_OverflowError, "%lld does not fit %zu bits", number, 8 * sizeof(T));
        throw nb::python_error();
      }
      return number;
    }

    template <typename T>
    static T masked(PyObject* value) {
      const unsigned long long number = PyLong_AsUnsignedLongLongMask(value);
      if (number == ~0ull && PyErr_Occurred()) throw nb::python_error();
      return number;
    }

    static double real(PyObject* value) {
      const double number = PyFloat_AsDouble(value);
      if (number == -1 && PyErr_Occurred()) throw nb::python_error();
      return number;
    }
  };

  const std::string types_;
  const std::vector<size_t> sizes_;
  size_t bytes_ = 0;
  LoadedKernels loaded_;
  Geometry geometry_;
  nb::object loader_, address_of_;
};

}  // namespace artifact_loader::python::triton
