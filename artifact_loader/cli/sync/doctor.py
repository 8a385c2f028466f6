"""Show the settings, the stores, the driver and GPUs, and which families each GPU can run.

It also says whether the installed FlashInfer is the one that the families are of.
"""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from artifact_loader.cli.output import add_manifests_option, chosen_manifests, report
from artifact_loader.cli.selecting import labels
from artifact_loader.flashinfer.checking import compare_tables
from artifact_loader.flashinfer.inputs import holds_modules
from artifact_loader.flashinfer.layout import is_flashinfer
from artifact_loader.manifest import Manifest
from artifact_loader.registry import Registry
from artifact_loader.settings import Settings, read_settings
from artifact_loader.store.destination import Destination
from artifact_loader.store.objects import wanted_table
from artifact_loader.store.search import installed_stores
from artifact_loader.sync.sources import Sources
from artifact_loader.transports import without_secrets
from artifact_loader.transports.base import Missing, Store
from kernel_meta.arch import Device, driver_version_text
from kernel_meta.errors import ArtifactError, InputError, LaunchError
from kernel_meta.formatting import format_size
from kernel_meta.hosts import unmet_needs
from kernel_meta.resolve.resolver import Resolver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifests_option(parser, "also try its stores and families")


def run(args: argparse.Namespace) -> int:
    settings = read_settings()
    problems: list[str] = []
    devices, gpus = _gpus()
    found: dict[str, Any] = {"settings": _settings(settings), "gpus": gpus}
    manifests = chosen_manifests(args, settings, required=False)
    registries = [Registry(one, settings._replace(trusted_keys=())) for one in manifests]
    if registries:
        found |= _try_manifests(registries, settings, devices, problems)
    lines = [
        line
        for section, items in found.items()
        for line in [section, *(f"  {name}: {value}" for name, value in items.items())]
    ]
    report(args, found | {"problems": problems}, "\n".join(lines))
    return 1 if problems else 0


def _try_manifests(
    registries: Sequence[Registry], settings: Settings, devices: list[Device], problems: list[str]
) -> dict[str, dict[str, str]]:
    def attempt(subject: str, describe: Callable[[], str]) -> str:
        try:
            return describe()
        except ArtifactError as error:
            problems.append(subject)
            return f"FAILED: {error}"

    signatures, asked = {}, dict[str, tuple[Store, set[str]]]()
    for number, registry in enumerate(registries, 1):
        name = registry.manifest.name or registry.manifest.path
        subject = f"signature {number}, of {name}" if len(registries) > 1 else "signature"
        signatures[subject] = attempt(subject, partial(_signer, registry, settings))
        for store in registry.stores:
            _, pins = asked.setdefault(store.location, (store, set()))
            pins.update(registry.manifest.pins.values())
    stores = {at: attempt(at, partial(_store, *one, settings)) for at, one in asked.items()}
    sources = Sources.of(registries, fills_cache=False)
    for remote in sources.remote_by_pin.values():
        # Asking again would only wait again.
        remote[:] = [store for store in remote if store.location not in problems]
    pinned = {item: one.manifest for one in registries for item in one.manifest.pins.items()}
    families = {
        label: attempt(label, partial(_family, name, pinned[name, pin], sources, devices))
        for label, (name, pin) in zip(labels(pinned), pinned, strict=True)
    }
    found = {"manifest": signatures, "stores": stores, "families": families}
    installed = {
        label: verdict
        for label, (name, pin) in zip(labels(pinned), pinned, strict=True)
        if label not in problems
        and (verdict := attempt(label, partial(_flashinfer, name, pinned[name, pin], sources)))
    }
    return found | ({"installed FlashInfer": installed} if installed else {})


def _flashinfer(name: str, manifest: Manifest, sources: Sources) -> str:
    table = sources.families(manifest, [name])[0].table
    if not (is_flashinfer(table) or holds_modules(table)):
        return ""
    mismatches = compare_tables([table])
    text = "; ".join(mismatch.text for mismatch in mismatches)
    if any(mismatch.is_certain for mismatch in mismatches):
        raise InputError(text)
    return text or "matches"


def _settings(settings: Settings) -> dict[str, str]:
    lists = {
        "stores in place of the manifest's": map(without_secrets, settings.stores),
        "tokens for": settings.tokens,
        "trusted keys": settings.trusted_keys,
        "data wheels": [store.location for store in installed_stores()],
    }
    return {
        "cache": f"{settings.cache} ({_room(settings.cache)})",
        "offline": "yes" if settings.offline else "no",
        "timeout": f"{settings.timeout_seconds:g} s",
        "CA file": settings.ca_file or "the default",
        "usage log": settings.usage_log or "none",
    } | {name: ", ".join(items) or "none" for name, items in lists.items()}


def _room(folder: str) -> str:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    try:
        with tempfile.TemporaryFile(dir=folder):
            return f"{format_size(shutil.disk_usage(folder).free)} free"
    except OSError as error:
        return f"{error.strerror}, so nothing can be downloaded"


def _gpus() -> tuple[list[Device], dict[str, str]]:
    from artifact_loader import runtime

    try:
        devices = runtime.devices()
    except LaunchError as error:
        return [], {"none": str(error)}
    drivers = [driver_version_text(d.driver) if d.driver else "of unknown version" for d in devices]
    return devices, {str(n): f"{d.arch}, driver {drivers[n]}" for n, d in enumerate(devices)}


def _signer(registry: Registry, settings: Settings) -> str:
    if not settings.trusted_keys:
        return "not checked, since no key is trusted"

    from artifact_loader.manifest.signing import check_signature

    return f"by {check_signature(registry.manifest, settings.trusted_keys)}"


def _store(store: Store, pins: set[str], settings: Settings) -> str:
    if settings.offline and not store.is_local:
        return "not asked, since ARTIFACT_LOADER_OFFLINE is set"
    held = 0
    for pin in pins:
        with suppress(Missing):
            Destination(store).read(wanted_table(pin))
            held += 1
    return f"has {held} of the {len(pins)} tables"


def _family(name: str, manifest: Manifest, sources: Sources, devices: list[Device]) -> str:
    table = sources.families(manifest, [name])[0].table
    words = [f"{len(table)} entries for {', '.join(table.targets) or 'no target'}"]
    host = None
    if table.hosts:
        from artifact_loader.runtime.modules import this_host

        host = this_host(table.hosts)
        unmet = {why: None for needs in table.hosts for why in unmet_needs(needs, host)}
        words += [f"runs host code, and this host is {host}", *(f"a module {w}" for w in unmet)]
    for device in dict.fromkeys(devices):
        rows = Resolver(table).device_rows(device._replace(host=host))
        words.append(f"{device.arch} runs {rows.usable.bit_count() or 'none'}")
        if too_new := (rows.arch & ~rows.driver).bit_count():
            words.append(f"{too_new} more need a newer driver")
    return "; ".join(words)
