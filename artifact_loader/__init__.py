"""Get prebuilt GPU kernels from a checksummed store, and run them."""

from artifact_loader.family import Entry, Family, Support
from artifact_loader.libraries import install
from artifact_loader.registry import FamilyNotFound, Registry
from kernel_meta.errors import (
    AmbiguousRequest,
    ArtifactError,
    BinaryError,
    BuildError,
    CacheError,
    FormatError,
    InputError,
    IntegrityError,
    KernelNotFound,
    LaunchError,
    RequestError,
    StoreUnavailable,
)

__all__ = [
    "AmbiguousRequest",
    "ArtifactError",
    "BinaryError",
    "BuildError",
    "CacheError",
    "Entry",
    "Family",
    "FamilyNotFound",
    "FormatError",
    "InputError",
    "IntegrityError",
    "KernelNotFound",
    "LaunchError",
    "Registry",
    "RequestError",
    "StoreUnavailable",
    "Support",
    "install",
]
