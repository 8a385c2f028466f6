"""Generate a C++ table of one family, for hosts that have no Python."""

from __future__ import annotations

import argparse

from artifact_loader.cli.output import UsageError, add_manifest_option, parse_device_word, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_manifest_option(parser)
    parser.add_argument("family", nargs="?", help="needed if the manifest pins several")
    parser.add_argument("-o", "--output", metavar="FILE", help="the default is FAMILY_kernels.hpp")
    parser.add_argument("--arch", action="append", default=[], help="only this device; may repeat")
    parser.add_argument("--namespace", help="the default is FAMILY_kernels")
    parser.add_argument("--blobs", metavar="DIR", help="also export its entries' blobs, unpacked")


def run(args: argparse.Namespace) -> int:
    from artifact_loader.files import writing_output
    from artifact_loader.parallel import map_in_threads
    from artifact_loader.registry import Registry
    from artifact_loader.store.layout import blob_name
    from artifact_loader.transports.folder import FolderStore
    from kernel_meta.analysis.header import Header, default_namespace
    from kernel_meta.analysis.requests import devices_for
    from kernel_meta.formatting import counted

    registry = Registry(args.manifest)
    if args.family is None and len(registry) != 1:
        raise UsageError(f"name one family of {args.manifest}: {', '.join(registry)}")
    family = registry[args.family or next(iter(registry))]
    table = family.table
    devices = list(map(parse_device_word, args.arch)) or devices_for(table)
    header = Header(family.resolver, family.pin, devices)
    blobs: list[str] = []
    if args.blobs:
        named = {kernel.sha256 for number in header.rows for kernel in table.kernels(number)}
        blobs, store = sorted(filter(table.blob, named)), FolderStore(args.blobs)
        map_in_threads(lambda sha256: store.write(blob_name(sha256), family.read(sha256)), blobs)
    namespace = args.namespace or default_namespace(family.name)
    output = args.output or f"{default_namespace(family.name)}.hpp"
    with writing_output(output) as file:
        file.writelines(f"{line}\n".encode() for line in header.lines(namespace))
    archs = [device.arch for device in devices]
    text = (
        f"{output}: {namespace}::kTable, {counted(len(header.rows), 'entry')} for {' '.join(archs)}"
    )
    text += f"\n{args.blobs}: {counted(len(blobs), 'blob')}" if args.blobs else ""
    data = {"output": output, "namespace": namespace, "devices": archs, "entries": len(header.rows)}
    report(args, {**data, "blobs": len(blobs)}, text)
    return 0
