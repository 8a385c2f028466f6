"""The cost of a family's call into a host module, beside tvm-ffi calling the same function.

It needs an NVIDIA GPU, torch, tvm-ffi and nvcc.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

from artifact_loader import Registry, runtime
from artifact_loader.build.family import build_family
from artifact_loader.build.spec import read_spec
from artifact_loader.publish.publisher import publish
from artifact_loader.runtime.modules import load_module
from tools.bench.harness import alternating_medians, show
from tools.bench.launch import calls_of, each, timer

ROUNDS = 101
SOURCE = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
using tvm::ffi::TensorView;

__global__ void sum(const float* a, const float* b, float* out, long count) {
  const long at = 256L * blockIdx.x + threadIdx.x;
  if (at < count) out[at] = a[at] + b[at];
}
void launching(TensorView a, TensorView b, TensorView out) {
  const auto stream = (cudaStream_t)TVMFFIEnvGetStream(kDLCUDA, a.device().device_id);
  sum<<<(a.size(0) + 255) / 256, 256, 0, stream>>>(
      (float*)a.data_ptr(), (float*)b.data_ptr(), (float*)out.data_ptr(), a.size(0));
}
void empty(TensorView, TensorView, TensorView) {}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(launching, launching);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(empty, empty);
"""
FAMILY = """
name = "add"
columns.work = { type = "str", default = "%s" }
variants = [{ arch = "%s" }]
call.args = [
  { name = "a", dtype = "fp32", shape = ["count"], align = 16 },
  { name = "b", dtype = "fp32", shape = ["count"], align = 16 },
  { name = "out", dtype = "fp32", shape = ["count"], align = 16, output = true },
]
[[launch.main.kernels]]
build = { nvcc = "add.cu", symbol = "{work}" }
args = ["a", "b", "out"]
"""


def compare(work: str, folder: Path) -> None:
    (folder / "add.cu").write_text(SOURCE)
    (folder / "family.toml").write_text(FAMILY % (work, runtime.current_device().arch))
    publish([build_family(read_spec(folder))], folder / "store", folder / "manifest.toml")
    family = Registry(folder / "manifest.toml")["add"]
    peer = load_module(family.entry(0).row, family.read)[work]
    calls = calls_of([1024] * 8)
    timers = (timer(each(function, calls)) for function in (family, peer))
    ours, theirs = alternating_medians(ROUNDS, *timers)
    show(f"Family call into a host module, {work} function", ours, "us", theirs)
    show("  more than tvm-ffi", ours - theirs, "us", at_most=0.5)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for work in ("empty", "launching"):
            compare(work, Path(folder))


if __name__ == "__main__":
    main()
