// Element types, and the integers that stand for text in expressions.
#pragma once

#include <cstdint>
#include <string_view>

namespace artifact_loader {

// No text has this code.
constexpr int64_t kUnknownText = -1;

// The hash that kernel_meta.expression.Text starts from. It is a dtype's code. Other texts may
// share one, so their codes are looked up in the plan or the table.
constexpr int64_t text_code(std::string_view text) {
  constexpr uint64_t kLargestPrime = (uint64_t{1} << 63) - 25;
  __uint128_t code = 1;
  for (unsigned char byte : text) code = (code << 8 | byte) % kLargestPrime;
  return static_cast<int64_t>(code);
}

struct Dtype {
  constexpr Dtype(std::string_view name, uint8_t dlpack_code, int64_t bytes)
      : name(name), code(text_code(name)), dlpack_code(dlpack_code), bytes(bytes) {}

  std::string_view name;
  int64_t code;
  uint8_t dlpack_code;
  int64_t bytes;
};

// The most used come first. An e2m1 element is a byte that holds two values.
inline constexpr Dtype kDtypes[] = {
    {"bf16", 4, 2},
    {"fp16", 2, 2},
    {"fp32", 2, 4},
    {"int32", 0, 4},
    {"e4m3", 10, 1},
    {"int64", 0, 8},
    {"uint8", 1, 1},
    {"int8", 0, 1},
    {"e5m2", 12, 1},
    {"e8m0", 14, 1},
    {"e2m1", 17, 1},
    {"fp64", 2, 8},
    {"bool", 6, 1},
    {"int16", 0, 2},
    {"uint16", 1, 2},
    {"uint32", 1, 4},
    {"uint64", 1, 8},
    {"float8_e4m3fnuz", 11, 1},
    {"float8_e5m2fnuz", 13, 1},
};

// Null if there is none.
constexpr const Dtype* find_dtype(int64_t code) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.code == code) return &dtype;
  }
  return nullptr;
}

constexpr const Dtype* find_dtype(std::string_view name) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.name == name) return &dtype;
  }
  return nullptr;
}

}  // namespace artifact_loader
