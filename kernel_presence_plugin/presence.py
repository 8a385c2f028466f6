"""What the `kernel_presence` fixture gives."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import pytest

from artifact_loader import AmbiguousRequest, ArtifactError, Entry, KernelNotFound, Registry
from kernel_meta.analysis.presence import Requirement, run_check
from kernel_meta.analysis.presence.findings import MAX_SHOWN, outcome_findings
from kernel_meta.analysis.presence.formats import describe
from kernel_meta.analysis.presence.requirements import Kind, parse_requirement
from kernel_meta.arch import parse_device
from kernel_presence_plugin import MANIFEST_OPTION, manifest_path

_KEPT = pytest.StashKey["KernelPresence"]()


class KernelPresence:
    def __init__(self, manifest: str | os.PathLike[str]) -> None:
        self.registry = Registry(manifest)

    def require(self, family: str, /, **cells: Any) -> None:
        """As a `[[require]]` block."""
        __tracebackhide__ = True
        self.check(_written_by_caller("require", family, cells))

    def forbid(self, family: str, /, **cells: Any) -> None:
        """As a `[[forbid]]` block."""
        __tracebackhide__ = True
        self.check(_written_by_caller("forbid", family, cells))

    def resolve_all(self, family: str, requests: Iterable[Mapping[str, Any]]) -> list[Entry]:
        """Each request, with its `arch`, must get one entry exactly as a live call would."""
        __tracebackhide__ = True
        kernels, entries, failures, count = self.registry[family], [], list[str](), 0
        for count, request in enumerate(requests, 1):
            if request.get("arch") is None:
                pytest.fail(
                    f"request {count} has no arch, and the check uses no GPU", pytrace=False
                )
            try:
                entries.append(entry := kernels.resolve(**request))
            except (KernelNotFound, AmbiguousRequest) as error:
                failures.append(str(error))
                continue
            table = kernels.table
            if table.has_binaries and not all(table.blob(k.sha256) for k in entry.row.kernels):
                failures.append(f"{entry.symbol} was published without its binary")
        if not count:
            pytest.fail("there was no request to check", pytrace=False)
        if failures:
            summary = f"{len(failures):,} of {count:,} requests get no kernel"
            pytest.fail("\n\n".join([summary, *failures[:MAX_SHOWN]]), pytrace=False)
        return entries

    def check(self, requirement: Requirement) -> None:
        __tracebackhide__ = True
        check = run_check([requirement], lambda name: self.registry[name].resolver, audit=False)
        errors = []
        for finding in outcome_findings(check.outcomes[0]):
            if finding.level == "error":
                errors.append(f"{requirement.where}: {describe(finding)}")
            else:
                warnings.warn_explicit(
                    describe(finding), UserWarning, requirement.path, requirement.line
                )
        if errors:
            pytest.fail("\n".join(errors), pytrace=False)


def presence_for(config: pytest.Config) -> KernelPresence:
    if _KEPT not in config.stash:
        path = manifest_path(config)
        if path is None:
            raise ArtifactError(f"set {MANIFEST_OPTION} in pytest's settings, or --kernel-manifest")
        config.stash[_KEPT] = KernelPresence(path)
    return config.stash[_KEPT]


def _written_by_caller(kind: Kind, family: str, cells: Mapping[str, Any]) -> Requirement:
    def as_toml(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: as_toml(one) for name, one in value.items()}
        return [*map(as_toml, value)] if isinstance(value, list | tuple | set | range) else value

    block = {"family": family, **cells}
    if isinstance(arch := cells.get("arch"), tuple) and all(type(n) is int for n in arch):
        block["arch"] = parse_device(arch).arch  # As torch gives a device's capability.
    caller = sys._getframe(2)
    return parse_requirement(kind, as_toml(block), caller.f_code.co_filename, caller.f_lineno)
