"""AMD code objects, version 3 and later, as LLVM's AMDGPU usage guide describes them."""

from __future__ import annotations

import math
import operator
import re
from typing import Any

from kernel_meta.arch import Target
from kernel_meta.binaries.elf import Elf
from kernel_meta.binaries.image import Image, Member, Traits
from kernel_meta.errors import BinaryError
from kernel_meta.model import Kernel

MACHINE = 224

_NT_AMDGPU_METADATA = 32
_POINTER = (Member(0, 8, "pointer"),)
_CHIPS = {
    0x2C: "gfx900",
    0x2F: "gfx906",
    0x30: "gfx908",
    0x36: "gfx1030",
    0x3F: "gfx90a",
    0x41: "gfx1100",
    0x43: "gfx1150",
    0x46: "gfx1101",
    0x47: "gfx1102",
    0x48: "gfx1200",
    0x49: "gfx1250",
    0x4A: "gfx1151",
    0x4C: "gfx942",
    0x4E: "gfx1201",
    0x4F: "gfx950",
}


def read_hsaco(elf: Elf) -> Image:
    import msgpack

    chip = _CHIPS.get(elf.flags & 0xFF)
    kernels, traits = {}, {}
    try:
        for metadata in map(msgpack.unpackb, elf.notes(_NT_AMDGPU_METADATA)):
            # From version 4 on, a code object also names its chip.
            chip = chip or metadata.get("amdhsa.target", "").partition("--")[2].partition(":")[0]
            for description in metadata["amdhsa.kernels"]:
                kernel, its_traits = _read_kernel(description)
                kernels[kernel.symbol], traits[kernel.symbol] = kernel, its_traits
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise BinaryError(f"its metadata note is damaged ({error!r})") from None
    if not chip or not chip.startswith("gfx"):
        chip = f"gfx?({elf.flags & 0xFF:#x})"  # The other members of its bundle may still serve.
    unlinked = elf.describe_unlinked(elf.symbols(".dynsym")[1] if ".dynsym" in elf.sections else [])
    found = re.search(rb"(clang) version ([\d.]{1,16})", elf.read(".comment"))
    compiler = b" ".join(found.groups()).decode() if found else ""
    return Image(Target(chip), kernels, traits, compiler=compiler, unlinked=unlinked)


def _read_kernel(description: dict[str, Any]) -> tuple[Kernel, Traits]:
    required = [*map(operator.index, description.get(".reqd_workgroup_size", ())[:3])]
    cluster = tuple(map(operator.index, description.get(".cluster_dims", ())[:3]))
    # The runtime fills in the hidden arguments itself.
    arguments = [a for a in description.get(".args", ()) if a[".value_kind"][:7] != "hidden_"]
    kernel = Kernel(
        str.strip(description[".name"]),
        sha256="",
        kind="hsaco",
        params=tuple(operator.index(argument[".size"]) for argument in arguments),
        threads=math.prod(required or [operator.index(description[".max_flat_workgroup_size"])]),
        static_shared_bytes=operator.index(description[".group_segment_fixed_size"]),
        registers=operator.index(description.get(".vgpr_count", 0)),
        cluster=cluster if any(cluster) else (),
    )
    params = [_POINTER if one[".value_kind"] == "global_buffer" else () for one in arguments]
    every_kind = {argument[".value_kind"] for argument in description.get(".args", ())}
    dynamic = not every_kind.isdisjoint({"dynamic_shared_pointer", "hidden_dynamic_lds_size"})
    return kernel, Traits(required, dynamic, params)
