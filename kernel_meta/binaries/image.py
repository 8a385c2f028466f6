"""What every reader gives back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kernel_meta.arch import Target
from kernel_meta.model import Kernel


class Image(NamedTuple):
    """Code for one target. A fatbin or an offload bundle holds several."""

    target: Target
    kernels: Mapping[str, Kernel]
    """The keys are symbols, and no kernel has its sha256 yet."""
    min_driver: int = 0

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
