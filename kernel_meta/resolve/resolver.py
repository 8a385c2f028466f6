"""Chooses the one entry for a device and a request, or raises an error that explains the miss."""

from __future__ import annotations

from kernel_meta.arch import Device
from kernel_meta.resolve.matching import Matcher, Request


class Resolver(Matcher):
    def resolve(self, device: Device, request: Request) -> int:
        """Returns its number, or raises KernelNotFound, AmbiguousRequest or RequestError."""
        complete = self.with_defaults(request)
        rows, sizes = self.select(complete)
        guards = self.guard_rows(sizes, rows & self.device_rows(device).usable)
        rows = guards.passing | guards.undecided
        if rows and complete.keys() >= self.required:
            rows = self.best(rows, device, guards)
            if rows.bit_count() == 1:
                return rows.bit_length() - 1

        from kernel_meta.resolve import misses

        if rows:
            raise misses.ambiguous(self, device, complete, rows)
        raise misses.not_found(self, device, complete)
