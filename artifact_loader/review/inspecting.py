"""Compares stored binaries with what their entries state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from kernel_meta.arch import parse_device, runs_on
from kernel_meta.binaries import Image, find_kernel, read_images, read_module
from kernel_meta.errors import BinaryError
from kernel_meta.hosts import least_host, unmet_needs
from kernel_meta.model import Kernel
from kernel_meta.table import Table


class Inspector:
    """Takes each verified blob of some entries, on any thread, and notes what does not agree."""

    def __init__(self, table: Table, rows: Iterable[int]) -> None:
        self._table = table
        self.users: dict[str, list[tuple[int, Kernel]]] = {}
        """The rows and kernels that use each blob."""
        self.faults: dict[int, str] = {}
        for number in rows:
            for kernel in table.kernels(number):
                self.users.setdefault(kernel.sha256, []).append((number, kernel))

    def __call__(self, sha256: str, data: bytes) -> None:
        images: Sequence[Image] = ()
        for number, kernel in self.users.get(sha256, ()):
            try:
                if kernel.kind == "host":
                    self._compare_module(number, kernel, bytes(data))
                    continue
                images = images or read_images(bytes(data), f"blob {sha256}")
                self._compare(number, kernel, images)
            except BinaryError as error:
                self.faults[number] = str(error)

    def _compare_module(self, number: int, stated: Kernel, data: bytes) -> None:
        row, module = self._table.row(number), read_module(data, f"blob {stated.sha256}")
        if unmet := unmet_needs(module.needs, least_host(row.host)):
            raise BinaryError(f"on the host that its entry states, it {'; '.join(unmet)}")
        self._compare(number, stated, module.images(row.arch))

    def _compare(self, number: int, stated: Kernel, images: Sequence[Image]) -> None:
        arch, where = self._table.fields["arch"].at(number), f"blob {stated.sha256}"
        # Other projects' tables may list a binary under a later device that also runs it.
        built = str(images[0].target) if len(images) == 1 else arch
        if not arch.endswith("f") and runs_on(built, parse_device(arch)):
            arch = built
        found, min_driver = find_kernel(images, stated.symbol, arch, where)
        if stated.params is not None and found.params != stated.params:
            raise BinaryError(
                f"{where} takes parameters of {[*(found.params or ())]} bytes, "
                f"but its entry states {[*stated.params]}"
            )
        if 0 < found.threads < stated.threads:
            raise BinaryError(f"{where} takes {found.threads} threads, not {stated.threads}")
        if min_driver > self._table.fields["min_driver"].at(number) > 0:
            raise BinaryError(f"{where} needs a newer driver than its entry states")
