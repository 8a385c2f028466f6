// The runner's exceptions, and arithmetic that raises one in place of wrapping around.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace artifact_loader {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The call may be valid, but no entry serves it.
class KernelNotFound : public Error {
 public:
  using Error::Error;
};

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

inline int64_t checked_product(int64_t left, int64_t right) {
  int64_t product;
  if (__builtin_mul_overflow(left, right, &product)) fail("a size overflows 64 bits");
  return product;
}

inline int64_t checked_sum(int64_t left, int64_t right) {
  int64_t sum;
  if (__builtin_add_overflow(left, right, &sum)) fail("a size overflows 64 bits");
  return sum;
}

}  // namespace artifact_loader
