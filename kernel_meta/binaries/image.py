"""What every reader gives back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from kernel_meta.arch import Target
from kernel_meta.model import Kernel

# ptxas leaves these symbols to the driver.
_DRIVER_SYMBOL = re.compile(
    r"vf?printf|malloc|free|__assertfail|__profile|(cnp|cudaGraph|__cuda_syscall|\.nv\.|__U[DF]T).*"
)


class Member(NamedTuple):
    """A parameter is made of these, as the kernel's compiler laid it out."""

    offset: int
    size: int
    kind: Literal["float", "integer", "pointer", "opaque"]
    name: str = ""


class Traits(NamedTuple):
    """Publishing checks a launch against these, and the table does not keep them."""

    block: Sequence[int] = ()
    """The kernel runs with no other block, if this is given."""
    dynamic_shared: bool = False
    params: Sequence[Sequence[Member]] = ()
    """A parameter of which nothing is known has no members."""


class Image(NamedTuple):
    """Code for one target. A fatbin or an offload bundle holds several."""

    target: Target
    kernels: Mapping[str, Kernel]
    """The keys are symbols, and no kernel has its sha256 yet."""
    traits: Mapping[str, Traits]
    min_driver: int = 0
    compiler: str = ""
    unlinked: str = ""
    """This says why no driver can load it, as a phrase to follow the file's name."""
    host: str = ""
    """A host module needs this of the host. Its `kernels` are the functions that it exports."""

    def is_built_for(self, declared: Target) -> bool:
        built = self.target
        if built.chip != declared.chip:
            return False
        if built.is_amd:  # The model that code is tuned to is not recorded in it.
            return True
        if built.ptx:
            return built.suffix == declared.suffix
        # Plain and `f` cubins run on the same devices, and not every assembler records which it is.
        return not declared.ptx and (built.suffix == "a") == (declared.suffix == "a")


def describe_undefined(symbols: Iterable[str]) -> str:
    missing = sorted(name for name in symbols if not _DRIVER_SYMBOL.fullmatch(name))
    return f"uses {', '.join(missing[:4])}, which it does not define" if missing else ""


def nvidia_compiler(text: bytes) -> str:
    version = re.search(rb"Cuda compilation tools, release [\d.]{1,9}, V([\d.]{1,16})", text)
    return f"CUDA {version[1].decode()}" if version else ""
