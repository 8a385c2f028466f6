"""Compiles CUDA C++ with NVRTC, which needs no GPU and no toolkit.

The family's files reach the compiler from memory. So no path gets into the binary, and a header
that the fingerprint does not cover cannot be included at all.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from cuda import pathfinder
from cuda.bindings import nvrtc

from artifact_loader.build.compiling import Builder, Built
from artifact_loader.build.spec import BuildJob, CudaBuild
from artifact_loader.store.verify import sha256_of
from kernel_meta.arch import parse_target
from kernel_meta.errors import BuildError, InputError
from kernel_meta.userfiles import read_text

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_FILE_OPTIONS = ("-I", "--include-path", "-include", "--pre-include")
_ARCH_OPTIONS = ("-arch", "--gpu-architecture")
# Their headers include their neighbours by bare name, which --no-source-include would not find.
_RELATIVE_INCLUDES = ("cooperative_groups", "cooperative_groups/details", "crt")
_ADVICE = {
    r'source file "crt/': "install the package nvidia-cuda-crt, which has this header",
    r'source file "(cuda|cub|nv)/': "an NVRTC without CCCL needs the package nvidia-cuda-cccl",
    r"cannot open source file": (
        "list its folder under `include`. NVRTC has no host headers: write <cuda/std/cstdint> "
        "for <cstdint>, and so on"
    ),
    r"invalid .*(--gpu-architecture|--nv_arch)": "this NVRTC does not build for that arch",
    r"__nv_name_map\(\d+\): error: identifier": "`symbol` must name a kernel of the source",
}


class _Sources(NamedTuple):
    name: str
    text: str
    headers: dict[str, str]
    """By the name that includes each."""
    sha256: str


class NvrtcBuilder(Builder):
    def __init__(self) -> None:
        self._read: dict[tuple[Path, ...], _Sources] = {}

    def fingerprint(self, job: BuildJob[CudaBuild]) -> object:
        return [
            self._toolchain,
            self._sources(job).sha256,
            _options(job),
            job.fill(job.build.symbol or ""),
        ]

    def build(self, job: BuildJob[CudaBuild]) -> Built:
        includes = [
            f"--include-path={Path(folder, inner)}"
            for inner in ("", *_RELATIVE_INCLUDES)
            for folder in self._toolkit_includes
        ]
        options, symbol = _options(job) + includes, job.fill(job.build.symbol or "")
        try:
            return _compile(self._sources(job), options, symbol, parse_target(job.arch).ptx)
        except BuildError as error:
            raise BuildError(f"{job.where}: {error}") from None

    @cached_property
    def _toolkit_includes(self) -> list[str]:
        found = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl"))
        return list(dict.fromkeys(filter(None, found)))

    @cached_property
    def _toolchain(self) -> object:
        """An empty program's cubin names the compiler's exact build; nvrtcVersion does not."""
        empty = _compile(_Sources("empty.cu", "", {}, ""), ["-arch=sm_90"], None, ptx=False)
        headers = [
            (path.name, path.stat().st_size)
            for folder in self._toolkit_includes
            for path in sorted(Path(folder).glob("*.h*"))
        ]
        return sha256_of(empty.image + repr(headers).encode())

    def _sources(self, job: BuildJob[CudaBuild]) -> _Sources:
        paths = tuple(job.folder / p for p in [job.fill(job.build.cuda), *job.build.include])
        if paths not in self._read:
            self._read[paths] = _read_sources(paths[0], paths[1:])
        return self._read[paths]


def _options(job: BuildJob[CudaBuild]) -> list[str]:
    given = job.build.options
    for option in given:
        if option.strip().startswith(_FILE_OPTIONS + _ARCH_OPTIONS):
            raise InputError(f"{job.where}: use `include` or `arch`, not the option {option}")
    macros = []
    for name, value in job.values.items():
        if isinstance(value, str) and not re.fullmatch(r"\w+", value, re.ASCII):
            raise InputError(f"{job.where}: {name}={value!r} cannot be a macro; use a plain word")
        macros.append(f"-DCOLUMN_{name.upper()}={value if isinstance(value, str) else int(value)}")
    return [f"-arch={job.arch}", "--no-source-include", *macros, *given]


def _read_sources(source: Path, folders: Sequence[Path]) -> _Sources:
    text = read_text(source)
    headers: dict[str, str] = {}
    unscanned, seen = [(source, text)], set[tuple[str, Path]]()
    while unscanned:
        includer, code = unscanned.pop()
        for name in _INCLUDE.findall(code):
            places = (folder / name for folder in (includer.parent, source.parent, *folders))
            path = next((place.resolve() for place in places if place.is_file()), None)
            if path is None or (name, path) in seen:
                continue
            seen.add((name, path))
            header = read_text(path)
            if headers.setdefault(name, header) != header:
                raise InputError(f"{source} includes two different files as {name}; rename one")
            unscanned.append((path, header))
    digest = sha256_of(repr((source.name, text, sorted(headers.items()))).encode())
    return _Sources(source.name, text, headers, digest)


def _compile(sources: _Sources, options: list[str], symbol: str | None, ptx: bool) -> Built:
    names, texts = _encoded(list(sources.headers)), _encoded(list(sources.headers.values()))
    program = _call(
        "CreateProgram", *_encoded([sources.text, sources.name]), len(names), texts, names
    )
    try:
        if symbol:
            _call("AddNameExpression", program, symbol.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), _encoded(options))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _output(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            advice = [f"\nHint: {text}" for sign, text in _ADVICE.items() if re.search(sign, log)]
            log += "".join(advice[:1])
            raise BuildError(f"NVRTC refused {sources.name} ({status.name}):\n{log}")
        lowered = _call("GetLoweredName", program, symbol.encode()).decode() if symbol else None
        return Built(_output(program, "PTX" if ptx else "CUBIN"), lowered)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, kind: str) -> bytes:
    buffer = bytearray(_call(f"Get{kind}Size", program))
    _call(f"Get{kind}", program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(nvrtc, f"nvrtc{function}")(*arguments)
    except RuntimeError as error:
        raise BuildError(f"NVRTC could not be loaded: {error}") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BuildError(f"nvrtc{function} failed with {status.name}")
    return results[0] if results else None


def _encoded(texts: list[str]) -> list[bytes]:
    return [text.encode() for text in texts]
