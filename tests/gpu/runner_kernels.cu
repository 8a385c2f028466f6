// Small kernels, one for each thing that the runner can ask of a launch.

extern "C" __global__ void affine(const float* x, float* out, long long count, float factor,
                                  int shift) {
  const long long at = 1LL * blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) out[at] = x[at] * factor + shift;
}

// Persistent blocks take items from a counter, which must start at zero.
extern "C" __global__ void take_items(int* visits, int* counter, int count) {
  for (int item; (item = atomicAdd(counter, 1)) < count;) atomicAdd(visits + item, 1);
}

extern "C" __global__ void fill_shared(int* out, int bytes) {
  __shared__ volatile char fixed[1024];
  extern __shared__ volatile char dynamic[];
  fixed[bytes % 1024] = 3;
  dynamic[bytes - 1] = 4;
  *out = fixed[bytes % 1024] + dynamic[bytes - 1];
}

struct Large {
  char small;
  double* out;
  char padding[32000];
  double last;
};

extern "C" __global__ void read_struct(const __grid_constant__ Large large) {
  *large.out = large.small + large.last + large.padding[100];
}

struct alignas(64) TensorMap {
  char bytes[128];
};

// Copies one box of 8 by 16 floats, from the last index of the outermost dimension.
extern "C" __global__ void load_box(int outer, const __grid_constant__ TensorMap map, float* out) {
  __shared__ alignas(128) float box[128];
  __shared__ alignas(8) unsigned long long barrier;
  const unsigned to = __cvta_generic_to_shared(box), done = __cvta_generic_to_shared(&barrier);
  asm volatile(
      "{ .reg .pred ready;\n"
      "mbarrier.init.shared.b64 [%1], 1;\n"
      "fence.proxy.async.shared::cta;\n"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 512;\n"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%2, {0, 0, %3}], [%1];\n"
      "again: mbarrier.try_wait.parity.shared.b64 ready, [%1], 0;\n"
      "@!ready bra again; }" ::"r"(to),
      "r"(done), "l"(&map), "r"(outer)
      : "memory");
  for (int at = 0; at < 128; ++at) out[at] = box[at];
}

extern "C" __global__ void cluster_size(int* out) {
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(*out));
}

extern "C" __global__ void __cluster_dims__(2) fixed_cluster_size(int* out) {
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(*out));
}

extern "C" __global__ void dependent_increment(int* out) {
  asm volatile("griddepcontrol.launch_dependents;\ngriddepcontrol.wait;" ::: "memory");
  if (blockIdx.x == 0) *out += 1;
}

__device__ long long nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ void spin(long long duration) {
  const long long end = nanoseconds() + duration;
  while (nanoseconds() < end) {
  }
}

extern "C" __global__ void spin_then_stamp(long long* out, long long duration) {
  spin(duration);
  *out = nanoseconds();
}

extern "C" __global__ void release_then_spin(long long* out, long long duration) {
  asm volatile("griddepcontrol.launch_dependents;");
  spin(duration);
  *out = nanoseconds();
}

extern "C" __global__ void stamp_then_wait(long long* out, long long) {
  *out = nanoseconds();
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

extern "C" __global__ void mark_multiprocessor(long long* seen, long long duration) {
  unsigned number;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(number));
  spin(duration);
  seen[number] = 1;
}
