// A stand-in for libcuda that records launches, and refuses what the driver's documents forbid.

#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "machine.hpp"

using namespace stand_in;

#define CUDA_ENTER ENTER(CUresult)
#define NEED(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error

namespace {

constexpr int kOversizedBytes = 327 * 1024;

using Chain = std::deque<Work>;
struct Node {
  size_t index;
};
struct GraphData {
  Chain chain;
  std::deque<Node> nodes;
};

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

Context* current() { return context_stack().empty() ? nullptr : context_stack().back(); }
bool spoils_capture() {
  return !machine().capturing.empty() && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
}
Function& function_of(CUfunction handle) { return *reinterpret_cast<Function*>(handle); }
int shared_limit(int device) { return (machine().nvidia[device] == 80 ? 163 : 227) * 1024; }

template <typename Config>
CUresult read_launch(const Config& config, CUfunction function, void** params, Work& work) {
  NEED(function_of(function).context == current(), INVALID_HANDLE);
  NEED(static_cast<int>(config.sharedMemBytes) <= function_of(function).max_shared, INVALID_VALUE);
  NEED(config.gridDimX && config.gridDimY && config.gridDimZ, INVALID_VALUE);
  work = work_for(function, params);
  work.grid[0] = config.gridDimX, work.grid[1] = config.gridDimY, work.grid[2] = config.gridDimZ;
  work.block[0] = config.blockDimX, work.block[1] = config.blockDimY,
  work.block[2] = config.blockDimZ;
  work.shared = config.sharedMemBytes;
  return CUDA_SUCCESS;
}

Work fill_of(CUdeviceptr address, size_t bytes) {
  Work work;
  work.fill_address = address, work.fill_bytes = bytes;
  return work;
}

// Only a chain is accepted, since that is what keeps the order of a stream.
CUresult add_node(CUgraphNode* node, CUgraph handle, const CUgraphNode* before, size_t count,
                  Work work) {
  auto& graph = *reinterpret_cast<GraphData*>(handle);
  NEED(count == !graph.nodes.empty(), INVALID_VALUE);
  NEED(!count || *before == reinterpret_cast<CUgraphNode>(&graph.nodes.back()), INVALID_VALUE);
  *node = reinterpret_cast<CUgraphNode>(&graph.nodes.emplace_back(Node{graph.chain.size()}));
  graph.chain.push_back(work);
  return CUDA_SUCCESS;
}

Work& work_at(CUgraphExec graph, CUgraphNode node) {
  return reinterpret_cast<Chain*>(graph)->at(reinterpret_cast<Node*>(node)->index);
}

}  // namespace

// cuda.h renames many of these, to cuMemAlloc_v2 for example, and lookups use the plain name.
CUresult cuGetProcAddress(const char* name, void** address, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *address = dlsym(self, (std::string(name) + "_v2").c_str());
  if (!*address) *address = dlsym(self, name);
  return CUDA_SUCCESS;
}

// NVRTC calls this in any driver that it finds, to reach the driver's cache of compiled code.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

// clang-format off
CUresult cuGetErrorName(CUresult, const char** name) { return *name = "CUDA_ERROR", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "refused", CUDA_SUCCESS; }
CUresult cuInit(unsigned) { CUDA_ENTER; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = machine().driver_version, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { CUDA_ENTER; return *count = m.nvidia.size(), CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { CUDA_ENTER; return CUDA_SUCCESS; }
// clang-format on

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  CUDA_ENTER;
  NEED(static_cast<size_t>(device) < m.nvidia.size(), INVALID_DEVICE);
  const std::map<CUdevice_attribute, int> values{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, m.nvidia[device] / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, m.nvidia[device] % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, kSmCount},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_limit(device)},
      {CU_DEVICE_ATTRIBUTE_MAX_OVERSIZED_SHARED_MEMORY_PER_BLOCK,
       m.nvidia[device] == 107 ? kOversizedBytes : 0},
      {CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH, m.nvidia[device] >= 90}};
  return *value = values.count(which) ? values.at(which) : 1, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  CUDA_ENTER;
  NEED(static_cast<size_t>(device) < m.nvidia.size(), INVALID_DEVICE);
  return *context = reinterpret_cast<CUcontext>(&m.primaries[device]), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  NEED(current(), INVALID_CONTEXT);
  return *device = current()->device, CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long* id) {
  const Context* context = handle ? reinterpret_cast<Context*>(handle) : current();
  NEED(context, INVALID_CONTEXT);
  return *id = context->id, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return context_stack().push_back(reinterpret_cast<Context*>(context)), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  NEED(current(), INVALID_CONTEXT);
  *context = reinterpret_cast<CUcontext>(current());
  return context_stack().pop_back(), CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = reinterpret_cast<CUcontext>(current()), CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  CUDA_ENTER;
  Context* own = m.streams[stream].context;
  return *context = reinterpret_cast<CUcontext>(own ? own : current()), CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  CUDA_ENTER;
  if (!m.streams[stream].id) m.streams[stream].id = m.next_id++;
  return *id = m.streams[stream].id, CUDA_SUCCESS;
}

CUresult cuStreamSetAttribute(CUstream stream, CUstreamAttrID id, const CUstreamAttrValue* value) {
  CUDA_ENTER;
  m.streams[stream].attributes[id].assign(reinterpret_cast<const char*>(value), sizeof *value);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetAttribute(CUstream stream, CUstreamAttrID id, CUstreamAttrValue* value) {
  CUDA_ENTER;
  *value = {};
  m.streams[stream].attributes[id].copy(reinterpret_cast<char*>(value), sizeof *value);
  return CUDA_SUCCESS;
}

// A test keeps a stream busy by making cuEventQuery fail with CUDA_ERROR_NOT_READY.
// clang-format off
CUresult cuEventCreate(CUevent* event, unsigned) { CUDA_ENTER; return *event = reinterpret_cast<CUevent>(m.next_id++), CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent, CUstream stream) { CUDA_ENTER; NEED(!m.capturing.count(stream), CAPTURED_EVENT); return CUDA_SUCCESS; }
CUresult cuEventQuery(CUevent) { CUDA_ENTER; NEED(!spoils_capture(), STREAM_CAPTURE_UNSUPPORTED); return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent) { CUDA_ENTER; return CUDA_SUCCESS; }
// clang-format on

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  CUDA_ENTER;
  *status =
      m.capturing.count(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  CUDA_ENTER;
  NEED(!spoils_capture(), STREAM_CAPTURE_UNSUPPORTED);
  *library = static_cast<CUlibrary>(m.load(image));
  return *library ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* symbol) {
  CUDA_ENTER;
  *kernel = reinterpret_cast<CUkernel>(find_kernel(library, symbol));
  return *kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  CUDA_ENTER;
  NEED(current(), INVALID_CONTEXT);
  *function =
      reinterpret_cast<CUfunction>(m.function_in(current(), *reinterpret_cast<Kernel*>(kernel)));
  return CUDA_SUCCESS;
}

CUresult cuFuncLoad(CUfunction) {
  CUDA_ENTER;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  const Kernel& kernel = function_of(function).kernel;
  *value = which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES       ? kernel.static_shared
           : which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kernel.threads
                                                              : 1;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int value) {
  CUDA_ENTER;
  Function& function = function_of(handle);
  const int device = function.context->device;
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
    return m.nvidia[device] >= 90 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  }
  if (which == CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE) {
    NEED(value == CU_SHARED_MEMORY_MODE_ALLOW_OVERSIZED_SHARED_MEMORY && m.nvidia[device] == 107,
         INVALID_VALUE);
    return function.max_shared = kOversizedBytes - function.kernel.static_shared, CUDA_SUCCESS;
  }
  NEED(value + function.kernel.static_shared <= shared_limit(device), INVALID_VALUE);
  return function.max_shared = value, CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) {
  NEED(index < function_of(function).kernel.params.size(), INVALID_VALUE);
  return *offset = 0, *size = function_of(function).kernel.params[index], CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** params,
                          void**) {
  CUDA_ENTER;
  Work work;
  if (CUresult error = read_launch(*config, function, params, work)) return error;
  for (unsigned at = 0; at < config->numAttrs; ++at) {
    const auto& [id, padding, value] = config->attrs[at];
    if (id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      std::memcpy(work.cluster, &value.clusterDim, 12);
    if (id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) work.cooperative = value.cooperative;
    if (id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      work.programmatic = value.programmaticStreamSerializationAllowed;
    }
  }
  return m.run(work, config->hStream, false), CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
  CUDA_ENTER;
  NEED(value == 0, INVALID_VALUE);
  return m.run(fill_of(address, bytes), stream, false), CUDA_SUCCESS;
}

// Writes its arguments where the real map would be, as stand_in.read_tensor_map reads them.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* shape, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  CUDA_ENTER;
  NEED(reinterpret_cast<uintptr_t>(map) % alignof(CUtensorMap) == 0 && rank >= 1 && rank <= 5,
       INVALID_VALUE);
  struct {
    void* address;
    uint64_t shape[5], strides[4];
    uint32_t box[5], rank, type, swizzle, promotion, fill;
  } out{address, {}, {}, {}, rank, type, swizzle, promotion, fill};
  std::memcpy(out.shape, shape, 8 * rank);
  std::memcpy(out.strides, strides, 8 * (rank - 1));
  std::memcpy(out.box, box, 4 * rank);
  if (m.nvidia[current()->device] >= 100) out.shape[0] |= 1 << 21;  // The runner may clear it.
  *map = {};
  return std::memcpy(map, &out, sizeof out), CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return *graph = reinterpret_cast<CUgraph>(new GraphData), CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* params) {
  Work work;
  if (CUresult error = read_launch(*params, params->func, params->kernelParams, work)) return error;
  return add_node(node, graph, before, count, work);
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before,
                              size_t count, const CUDA_MEMSET_NODE_PARAMS* params, CUcontext) {
  return add_node(node, graph, before, count,
                  fill_of(params->dst, params->width * params->elementSize));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  CUDA_ENTER;
  NEED(!spoils_capture(), STREAM_CAPTURE_UNSUPPORTED);
  *executable =
      reinterpret_cast<CUgraphExec>(new Chain(reinterpret_cast<GraphData*>(graph)->chain));
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec graph, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* params) {
  CUDA_ENTER;
  return read_launch(*params, params->func, params->kernelParams, work_at(graph, node));
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec graph, CUgraphNode node,
                                        const CUDA_MEMSET_NODE_PARAMS* params, CUcontext) {
  CUDA_ENTER;
  return work_at(graph, node) = fill_of(params->dst, params->width * params->elementSize),
                        CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  CUDA_ENTER;
  NEED(!m.capturing.count(stream), STREAM_CAPTURE_UNSUPPORTED);
  for (const Work& work : *reinterpret_cast<Chain*>(graph)) m.run(work, stream, true);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
  CUDA_ENTER;
  return delete reinterpret_cast<Chain*>(graph), CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  return delete reinterpret_cast<GraphData*>(graph), CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  CUDA_ENTER;
  NEED(current(), INVALID_CONTEXT);
  *address = reinterpret_cast<CUdeviceptr>(allocate(bytes));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr address) {
  CUDA_ENTER;
  return std::free(reinterpret_cast<void*>(address)), CUDA_SUCCESS;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes),
         CUDA_SUCCESS;
}
