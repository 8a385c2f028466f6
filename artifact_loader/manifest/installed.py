"""Finds the manifests that installed libraries declare. No library is imported, since that is slow.

[project.entry-points."artifact_loader.manifests"]
mylib = "mylib.kernels:manifest.toml"
"""

from __future__ import annotations

import os
from importlib.metadata import entry_points
from importlib.util import find_spec

from kernel_meta.errors import InputError

GROUP = "artifact_loader.manifests"


def installed_manifests() -> list[str]:
    paths = []
    for point in sorted(entry_points(group=GROUP), key=lambda point: (point.name, point.value)):
        package, _, name = (part.strip() for part in point.value.partition(":"))
        top, *inner = package.split(".")
        spec = find_spec(top) if top.isidentifier() and name else None
        folders = (spec and spec.submodule_search_locations) or ()
        found = [path for f in folders if os.path.exists(path := os.path.join(f, *inner, name))]
        if not found:
            raise InputError(
                f"the entry point {point.name} of {GROUP} is {point.value!r}, "
                "which is not PACKAGE:FILE for a file in an installed package"
            )
        paths.append(found[0])
    if not paths:
        raise InputError(f"no installed library declares an entry point in the group {GROUP}")
    return paths
