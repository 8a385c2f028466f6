"""Takes the starter family down the whole path, each step as a user's program would."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import artifact_loader
from artifact_loader import runtime
from artifact_loader.build.family import build_family
from artifact_loader.build.spec import FileBuild, Spec, read_spec
from artifact_loader.family import Family
from artifact_loader.loopback import LoopbackServer
from artifact_loader.publish.publisher import publish
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings, read_settings
from kernel_meta.errors import BuildError, InputError, LaunchError

STARTER = Path(artifact_loader.__file__).with_name("starter")
_HIDDEN, _ROWS, _EPS = 4096, 257, 1e-6
_TOLERANCE = 1e-3  # Rounding to fp16 alone gives about 2e-4.
_REQUEST: dict[str, Any] = {"dtype": "fp16", "hidden": _HIDDEN}
# The driver compiles this for any GPU. One warp takes a row of _HIDDEN fp16 values in two passes.
_PTX = """
.version 7.0
.target sm_70
.address_size 64
.visible .entry add_rmsnorm(
  .param .u64 x, .param .u64 residual, .param .u64 weight, .param .u64 out, .param .f32 eps)
.reqntid 32
{
  .reg .u64 %x, %residual, %weight, %out, %row, %at, %from, %to;
  .reg .u32 %block, %lane, %step;
  .reg .f32 %a, %b, %sum, %eps;
  .reg .b16 %half;
  .reg .pred %more;
  ld.param.u64 %x, [x];                ld.param.u64 %residual, [residual];
  ld.param.u64 %weight, [weight];      ld.param.u64 %out, [out];
  ld.param.f32 %eps, [eps];
  mov.u32 %block, %ctaid.x;            mov.u32 %lane, %tid.x;
  mul.wide.u32 %row, %block, 8192;     add.u64 %x, %x, %row;
  add.u64 %residual, %residual, %row;  add.u64 %out, %out, %row;
  mov.f32 %sum, 0.0;                   mul.wide.u32 %at, %lane, 2;
ADD:
  add.u64 %from, %x, %at;              ld.b16 %half, [%from];  cvt.f32.f16 %a, %half;
  add.u64 %to, %residual, %at;         ld.b16 %half, [%to];    cvt.f32.f16 %b, %half;
  add.f32 %a, %a, %b;                  fma.rn.f32 %sum, %a, %a, %sum;
  cvt.rn.f16.f32 %half, %a;            st.b16 [%to], %half;
  add.u64 %at, %at, 64;                setp.lt.u64 %more, %at, 8192;  @%more bra ADD;
  mov.u32 %step, 16;
REDUCE:
  shfl.sync.bfly.b32 %a, %sum, %step, 31, -1;  add.f32 %sum, %sum, %a;
  shr.u32 %step, %step, 1;             setp.ne.u32 %more, %step, 0;   @%more bra REDUCE;
  div.rn.f32 %sum, %sum, 4096.0;       add.f32 %sum, %sum, %eps;
  rsqrt.approx.f32 %sum, %sum;         mul.wide.u32 %at, %lane, 2;
SCALE:
  add.u64 %from, %residual, %at;       ld.b16 %half, [%from];  cvt.f32.f16 %a, %half;
  add.u64 %from, %weight, %at;         ld.b16 %half, [%from];  cvt.f32.f16 %b, %half;
  mul.f32 %a, %a, %sum;                mul.f32 %a, %a, %b;
  add.u64 %to, %out, %at;              cvt.rn.f16.f32 %half, %a;      st.b16 [%to], %half;
  add.u64 %at, %at, 64;                setp.lt.u64 %more, %at, 8192;  @%more bra SCALE;
  ret;
}
"""


class Step(NamedTuple):
    name: str
    text: str
    facts: dict[str, object]


def run_demo(folder: Path, use_torch: bool) -> Iterator[Step]:
    spec, remark = read_spec(STARTER), ""
    try:
        draft = build_family(spec)
    except (InputError, BuildError):  # There is no NVRTC, or only another library's older one.
        draft = build_family(_from_ptx(spec, folder))
        remark = ", from PTX; with the `publish` extra, NVRTC builds them all"
    name, rows = draft.contents.name, draft.contents.rows
    targets = list(dict.fromkeys(row.arch for row in rows))
    text = f"{len(rows)} variant{'s' * (len(rows) > 1)} of {name} for {', '.join(targets)}{remark}"
    yield Step("build", text, {"variants": len(rows), "targets": targets})

    (done,) = publish([draft], folder / "store", folder / "manifest.toml")
    text = f"{done.blob_bytes} bytes packed to {done.stored_bytes}, pin {done.pin}"
    yield Step("publish", text, done._asdict())

    requests: list[str] = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, format: str, *args: object) -> None:
            requests.append(self.path)

    with LoopbackServer(partial(Handler, directory=folder / "store")).running() as address:
        url = f"http://{address}"
        yield Step("serve", url, {"url": url})
        own = read_settings()
        family = Registry(folder / "manifest.toml", Settings(own.cache, (url,), own.offline))[name]
        obstacle = _obstacle_to_launching(family)
        entry = family.resolve(arch="sm_90" if obstacle else None, **_REQUEST)
        size = len(entry.read())
        text = f"{entry} in {len(requests)} requests"
        yield Step("fetch", text, {"arch": entry.arch, "requests": len(requests)})
        yield Step("verify", f"{size} bytes have sha256 {entry.sha256}", {"sha256": entry.sha256})
        if obstacle:
            yield Step("launch", f"skipped: {obstacle}", {"skipped": obstacle})
            return
        arrays, error = _launch_and_compare(family, use_torch)
    if not error <= _TOLERANCE:
        raise LaunchError(f"the result differs from the float64 reference by {error:.1e}")
    text = f"with {arrays}: matches the float64 reference, relative error {error:.1e}"
    yield Step("launch", text, {"arrays": arrays, "relative_error": error})


def _from_ptx(spec: Spec, folder: Path) -> Spec:
    path = folder.absolute() / "add_rmsnorm.ptx"
    path.write_text(_PTX)
    variant = spec.variants[0]._replace(arch="compute_70", values=_REQUEST)
    launch = spec.launches[variant.launch]._replace(builds=(FileBuild(path.name),))
    return spec._replace(path=path, launches={variant.launch: launch}, variants=[variant])


def _obstacle_to_launching(family: Family) -> str:
    try:
        device = runtime.current_device()
    except LaunchError as error:
        return str(error)
    support = family.supports(arch=device, **_REQUEST)
    return "" if support else support.reason


def _launch_and_compare(family: Family, use_torch: bool) -> tuple[str, float]:
    """Gives the kind of array that was used, and the larger relative error of the two results."""
    random = np.random.default_rng()
    shapes = [(_ROWS, _HIDDEN), (_ROWS, _HIDDEN), (_HIDDEN,)]
    inputs = [random.standard_normal(shape).astype(np.float16) for shape in shapes]
    if use_torch and _torch_has_gpu():
        import torch

        x, residual, weight = (torch.from_numpy(array).cuda() for array in inputs)
        out = family(x, residual, weight, eps=_EPS)
        arrays, results = "torch tensors", [residual.cpu().numpy(), out.cpu().numpy()]
    else:
        x, residual, weight = map(runtime.DeviceArray.from_numpy, inputs)
        out = family(x, residual, weight, eps=_EPS)
        arrays, results = "plain device arrays", [residual.to_numpy(), out.to_numpy()]
    total = inputs[0].astype(np.float64) + inputs[1]
    normalised = total / np.sqrt((total**2).mean(axis=-1, keepdims=True) + _EPS) * inputs[2]
    pairs = zip(results, (total, normalised), strict=True)
    return arrays, float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _torch_has_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return bool(torch.cuda.is_available())
