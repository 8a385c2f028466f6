"""The steps of the demo. Each goes the way that a user's program would."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import NamedTuple

from artifact_loader import runtime
from artifact_loader.build.family import build_family
from artifact_loader.build.spec import read_spec
from artifact_loader.demo.launching import HIDDEN, TOLERANCE, launch_and_compare
from artifact_loader.family import Family
from artifact_loader.loopback import LoopbackServer
from artifact_loader.publish.publisher import publish
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings, read_settings
from kernel_meta.errors import LaunchError

STARTER = Path(__file__).parents[1] / "starter"
_REQUEST = {"dtype": "fp16", "hidden": HIDDEN}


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
        arrays, error = launch_and_compare(family, use_torch)
    if not error <= TOLERANCE:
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
