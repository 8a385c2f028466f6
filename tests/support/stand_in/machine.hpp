// The state behind the stand-in drivers. "Device" memory is host memory, and no kernel ever runs.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace stand_in {

struct Kernel {
  std::string symbol;
  std::vector<size_t> params;
  int threads, static_shared;
};

struct Context {
  int device;
  unsigned long long id;
};

struct Function {
  Kernel kernel;
  Context* context;
  int max_shared;
};

struct Work {
  Function* function = nullptr;  // Null for a fill.
  unsigned grid[3]{}, block[3]{}, cluster[3]{}, shared = 0;
  bool cooperative = false, programmatic = false;
  std::vector<std::string> params;
  uintptr_t fill_address = 0;
  size_t fill_bytes = 0;
};

struct StreamState {
  unsigned long long id = 0;   // It is given on first use.
  Context* context = nullptr;  // Null stands for the current one.
  std::map<int, std::string> attributes;
};

struct Machine {
  std::recursive_mutex mutex;
  std::vector<int> nvidia;                       // Compute capabilities, times ten.
  std::vector<std::pair<std::string, int>> amd;  // Architecture names and chip ids.
  int driver_version = 13000;
  bool recording = true;
  std::string events;
  std::map<std::string, int> failures;
  std::set<void*> capturing;
  std::map<void*, StreamState> streams;
  std::map<std::string, long> counts;
  std::deque<Context> contexts;
  std::deque<std::deque<Kernel>> libraries;
  std::deque<Function> functions;
  Context primaries[8];
  unsigned long long next_id = 1;
  int (*read_image)(const void* image) = nullptr;  // Calls stand_in_add_kernel for each kernel.

  // Counts the call, and gives the error that a test asked for, or 0.
  int enter(const char* name);
  void* load(const void* image);
  Function* function_in(Context* context, const Kernel& kernel);
  void run(const Work& work, void* stream, bool from_graph);
};

Machine& machine();
std::vector<Context*>& context_stack();
Work work_for(void* function, void** params);
Kernel* find_kernel(void* library, const char* symbol);
void* allocate(size_t bytes);

constexpr int kSmCount = 132;

}  // namespace stand_in

#define ENTER(Result)                         \
  stand_in::Machine& m = stand_in::machine(); \
  std::lock_guard lock(m.mutex);              \
  if (int code = m.enter(__func__)) return static_cast<Result>(code)
