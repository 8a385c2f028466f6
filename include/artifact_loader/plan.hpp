// Reads a plan, the compiled form of a launch description that kernel_meta.launch writes.
//
// A plan is a run of integers and `length:text` strings, each followed by a space. Every number is
// read against bounds, so that no plan can make the runner touch memory that is not its own.
#pragma once

#include <charconv>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "artifact_loader/error.hpp"

namespace artifact_loader {

constexpr int64_t kPlanFormat = 2;
constexpr int64_t kMin = std::numeric_limits<int64_t>::min();
constexpr int64_t kMax = std::numeric_limits<int64_t>::max();

class PlanReader {
 public:
  explicit PlanReader(std::string_view plan) : rest_(plan) {
    if (int64_t format = integer(); format != kPlanFormat) {
      fail("the plan is in format ", format, ", and this runner reads format ", kPlanFormat);
    }
  }

  int64_t integer(int64_t least = kMin, int64_t most = kMax) {
    int64_t value = 0;
    auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    size_t length = end - rest_.data();
    expect(error == std::errc() && length < rest_.size() && least <= value && value <= most);
    rest_.remove_prefix(length + 1);
    return value;
  }

  bool flag() { return integer(0, 1); }

  uint32_t index(size_t count) { return integer(0, static_cast<int64_t>(count) - 1); }

  template <typename Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(integer(0, static_cast<int64_t>(last)));
  }

  int64_t alignment() {
    int64_t bytes = integer(1, 256);
    expect((bytes & (bytes - 1)) == 0);
    return bytes;
  }

  std::string text() {
    size_t length = integer(0);
    expect(length < rest_.size());
    std::string value(rest_.substr(0, length));
    rest_.remove_prefix(length + 1);
    return value;
  }

  template <typename Read>
  auto list(size_t most, Read read) {
    std::vector<decltype(read())> items;
    for (int64_t left = integer(0, most); left > 0; --left) items.push_back(read());
    return items;
  }

  void finish() const { expect(rest_.empty()); }

  void expect(bool holds) const {
    if (!holds) fail("the launch plan is malformed, ", rest_.size(), " bytes from its end");
  }

 private:
  std::string_view rest_;
};

}  // namespace artifact_loader
