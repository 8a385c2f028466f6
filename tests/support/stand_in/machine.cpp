// The stand-in's state, and the functions through which a test sets it up and reads its record.

#include "machine.hpp"

#include <cstdlib>
#include <cstring>
#include <sstream>

#include "dlpack.hpp"

namespace stand_in {

Machine& machine() {
  static Machine* instance = new Machine;
  return *instance;
}

std::vector<Context*>& context_stack() {
  thread_local std::vector<Context*> stack;
  return stack;
}

int Machine::enter(const char* name) {
  if (!recording) return 0;
  ++counts[name];
  auto failure = failures.find(name);
  return failure == failures.end() ? 0 : failure->second;
}

static thread_local std::deque<Kernel> being_read;

void* Machine::load(const void* image) {
  being_read.clear();
  // The reader needs the GIL, and a thread that holds the GIL may be waiting for our lock.
  mutex.unlock();
  const bool is_image = read_image(image);
  mutex.lock();
  return is_image ? &libraries.emplace_back(being_read) : nullptr;
}

Function* Machine::function_in(Context* context, const Kernel& kernel) {
  return &functions.emplace_back(Function{kernel, context, 48 * 1024 - kernel.static_shared});
}

void Machine::run(const Work& work, void* stream, bool from_graph) {
  if (!work.function) std::memset(reinterpret_cast<void*>(work.fill_address), 0, work.fill_bytes);
  if (!recording) return;
  std::ostringstream out;
  out << "{\"stream\":" << reinterpret_cast<uintptr_t>(stream) << ",\"from_graph\":" << from_graph;
  if (!work.function) {
    out << ",\"symbol\":null,\"address\":" << work.fill_address << ",\"bytes\":" << work.fill_bytes;
  } else {
    for (auto [name, size] :
         {std::pair{"grid", work.grid}, {"block", work.block}, {"cluster", work.cluster}}) {
      out << ",\"" << name << "\":[" << size[0] << "," << size[1] << "," << size[2] << "]";
    }
    out << ",\"symbol\":\"" << work.function->kernel.symbol << "\",\"shared_bytes\":" << work.shared
        << ",\"device\":" << work.function->context->device
        << ",\"context\":" << work.function->context->id << ",\"cooperative\":" << work.cooperative
        << ",\"programmatic\":" << work.programmatic << ",\"params\":[";
    for (const std::string& param : work.params) {
      out << (&param == work.params.data() ? "\"" : ",\"");
      for (unsigned char byte : param)
        out << "0123456789abcdef"[byte >> 4] << "0123456789abcdef"[byte & 15];
      out << "\"";
    }
    out << "]";
  }
  events += out.str() + "}\n";
}

Work work_for(void* function, void** params) {
  Work work;
  work.function = static_cast<Function*>(function);
  if (!machine().recording) return work;
  for (size_t size : work.function->kernel.params) {
    work.params.emplace_back(static_cast<const char*>(*params++), size);
  }
  return work;
}

Kernel* find_kernel(void* library, const char* symbol) {
  for (Kernel& kernel : *static_cast<std::deque<Kernel>*>(library)) {
    if (kernel.symbol == symbol) return &kernel;
  }
  return nullptr;
}

// Filled with a pattern, so that a test can tell what was zeroed.
void* allocate(size_t bytes) {
  if (bytes > size_t{1} << 30) return nullptr;
  return std::memset(std::aligned_alloc(256, (bytes + 255) / 256 * 256), 0xAB, bytes);
}

}  // namespace stand_in

using namespace stand_in;
namespace dlpack = artifact_loader::dlpack;

extern "C" {

void stand_in_reset(int (*read_image)(const void*)) {
  Machine& m = machine();
  std::lock_guard lock(m.mutex);
  m.nvidia.clear(), m.amd.clear(), m.events.clear(), m.failures.clear(), m.capturing.clear();
  m.counts.clear(), m.streams.clear(), context_stack().clear();
  m.recording = true;
  m.read_image = read_image;
  for (int device = 0; device < 8; ++device) m.primaries[device] = {device, m.next_id++};
}

void stand_in_add_nvidia(int capability, int driver_version) {
  machine().nvidia.push_back(capability);
  machine().driver_version = driver_version;
}
void stand_in_add_amd(const char* arch, int chip) { machine().amd.emplace_back(arch, chip); }
void stand_in_add_kernel(const char* symbol, const size_t* params, int count, int threads,
                         int shared) {
  being_read.push_back({symbol, {params, params + count}, threads, shared});
}
void stand_in_record(int on) { machine().recording = on; }
// While it is locked, every driver call of another thread waits.
void stand_in_lock(int on) { on ? machine().mutex.lock() : machine().mutex.unlock(); }
void stand_in_fail(const char* name, int code) {
  std::lock_guard lock(machine().mutex);
  machine().failures[name] = code;
}
long stand_in_count(const char* name) {
  std::lock_guard lock(machine().mutex);
  return machine().counts[name];
}

void stand_in_capture(void* stream, int on) {
  std::lock_guard lock(machine().mutex);
  on ? static_cast<void>(machine().capturing.insert(stream))
     : static_cast<void>(machine().capturing.erase(stream));
}

void* stand_in_new_context(int device) {
  return &machine().contexts.emplace_back(Context{device, machine().next_id++});
}

// The handle now names a new stream, as after the old one was destroyed.
void stand_in_new_stream(void* stream, void* context) {
  machine().streams[stream] = {0, static_cast<Context*>(context), {}};
}

const char* stand_in_take_events() {
  static std::string taken;
  std::lock_guard lock(machine().mutex);
  taken.clear();
  taken.swap(machine().events);
  return taken.c_str();
}

// A framework's own exchange API, made to say that its CPU tensors are on a GPU.
static dlpack::ExchangeApi real_api;
static thread_local void* current_stream;

void stand_in_set_stream(void* stream) { current_stream = stream; }

const dlpack::ExchangeApi* stand_in_exchange_api(const dlpack::ExchangeApi* real) {
  static dlpack::ExchangeApi api;
  api = real_api = *real;
  api.dltensor_from_py_object_no_sync = [](void* object, dlpack::Tensor* out) {
    const int result = real_api.dltensor_from_py_object_no_sync(object, out);
    out->device = {dlpack::kCuda, 0};
    return result;
  };
  api.managed_tensor_allocator = [](dlpack::Tensor* wanted, dlpack::VersionedTensor** out,
                                    void* context,
                                    void (*set_error)(void*, const char*, const char*)) {
    dlpack::Tensor on_cpu = *wanted;
    on_cpu.device = {dlpack::kCpu, 0};
    return real_api.managed_tensor_allocator(&on_cpu, out, context, set_error);
  };
  api.current_work_stream = [](int32_t, int32_t, void** out) { return *out = current_stream, 0; };
  return &api;
}
}
