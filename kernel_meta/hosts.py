"""Hosts: what a host module needs of a machine, what a machine has, and which suits which.

Both are written alike: `x86_64 glibc=2.34 libstdc++=3.4.30 cudart=13 tvm-ffi=0.1.5`. A module needs
only what it names. A host is taken to have what it leaves out, and says `none` of what it lacks.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from kernel_meta.errors import RequestError, suggestion

LIBRARIES = ("glibc", "libstdc++", "cudart", "tvm-ffi")
Version = tuple[int, ...]

_CPUS = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_VERSIONS = r"none|\d{1,4}(\.\d{1,4}){0,3}(,\d{1,4}){0,8}"


class Host(NamedTuple):
    cpu: str
    versions: Mapping[str, tuple[Version, ...]]
    """A machine may have several CUDA runtimes, and has at most one of each other library."""

    def __str__(self) -> str:
        stated = [name for name in LIBRARIES if name in self.versions]
        return " ".join([self.cpu, *(f"{n}={_text(self.versions[n])}" for n in stated)]).strip()


def parse_version(text: str) -> Version:
    """Reads the numbers that a version starts with."""
    match = re.match(r"\d{1,4}(\.\d{1,4}){0,2}", text)
    return tuple(map(int, match[0].split("."))) if match else ()


@functools.lru_cache(maxsize=256)
def parse_host(text: str) -> Host:
    cpu, versions = "", dict[str, tuple[Version, ...]]()
    for word in re.sub(r"\s*([=,])\s*", r"\1", text.lower()).split():
        name, _, written = word.partition("=")
        if word in _CPUS and not cpu:
            cpu = _CPUS[word]
        elif name in LIBRARIES and name not in versions and re.fullmatch(_VERSIONS, written):
            versions[name] = tuple(filter(None, map(parse_version, written.split(","))))
        else:
            hint = "" if name in (*LIBRARIES, *_CPUS) else suggestion(name, [*LIBRARIES, *_CPUS])
            raise RequestError(
                f"{word!r} does not belong in a host, which is written as "
                f"'x86_64 glibc=2.35 libstdc++=3.4.30 cudart=12,13 tvm-ffi=0.1.9'{hint}"
            )
    return Host(cpu, versions)


def unmet_needs(needs: str, host: str | None) -> list[str]:
    """Says what keeps a module from a host. None stands for any host."""
    if host is None:
        return []
    wanted, present = parse_host(needs), parse_host(host)
    if wanted.cpu and present.cpu and wanted.cpu != present.cpu:
        return [f"is built for {wanted.cpu}, but the host is {present.cpu}"]
    return [
        f"needs {name} {_text(versions)}, but the host has {_text(present.versions[name])}"
        + " (install artifact-loader with its `host` extra)" * (name == "tvm-ffi")
        for name, versions in wanted.versions.items()
        if name in present.versions
        and not all(any(_serves(name, v, n) for v in present.versions[name]) for n in versions)
    ]


def least_host(needs: str) -> str:
    """Gives the host that has what a module needs, and nothing more."""
    cpu, versions = parse_host(needs)
    return str(Host(cpu, {name: versions.get(name, ()) for name in LIBRARIES}))


def newness(needs: str) -> tuple[object, ...]:
    """Orders builds of one variant. The last that a host can run is the one that it gets."""
    cpu, versions = parse_host(needs)
    return versions.get("cudart", ()), *(versions.get(name, ()) for name in LIBRARIES), cpu


def _serves(name: str, present: Version, needed: Version) -> bool:
    # Each major version of the CUDA runtime is a library of its own, and TVM-FFI's minor version
    # names its ABI.
    same = {"cudart": 1, "tvm-ffi": 2}.get(name, 0)
    return present[:same] == needed[:same] and (*present, 0, 0)[:3] >= (*needed, 0, 0)[:3]


def _text(versions: tuple[Version, ...]) -> str:
    return ",".join(".".join(map(str, version)) for version in versions) or "none"
