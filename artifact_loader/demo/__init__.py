"""Takes the starter family down the whole path, each step as a user's program would."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple

import numpy as np

import artifact_loader
from artifact_loader import runtime
from artifact_loader.build.family import build_family
from artifact_loader.build.spec import read_spec
from artifact_loader.family import Family
from artifact_loader.loopback import LoopbackServer
from artifact_loader.publish.publisher import publish
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings, read_settings
from kernel_meta.errors import LaunchError

STARTER = Path(artifact_loader.__file__).with_name("starter")
_HIDDEN, _ROWS, _EPS = 4096, 257, 1e-6
_TOLERANCE = 1e-3  # Rounding to fp16 alone gives about 2e-4.
_REQUEST = {"dtype": "fp16", "hidden": _HIDDEN}


class Step(NamedTuple):
    name: str
    text: str
    facts: dict[str, object]


def run_demo(folder: Path, use_torch: bool) -> Iterator[Step]:
    draft = build_family(read_spec(STARTER))
    name, rows = draft.contents.name, draft.contents.rows
    targets = list(dict.fromkeys(row.arch for row in rows))
    text = f"{len(rows)} variants of {name} for {', '.join(targets)}"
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
