"""Hashing, with errors that say what arrived instead."""

from __future__ import annotations

import hashlib

from kernel_meta.errors import IntegrityError


def sha256_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def verified(data: bytes, sha256: str) -> bytes:
    if (found := sha256_of(data)) != sha256:
        raise corrupt(data, f"sha256 is {found}, not {sha256}")
    return data


def corrupt(start: bytes, cause: str) -> IntegrityError:
    """`start` is the beginning of the bad bytes, by which the usual impostors are known."""
    from kernel_meta.binaries import describe_impostor

    impostor = describe_impostor(start)
    return IntegrityError(f"corrupt: it is {impostor}" if impostor else f"corrupt: {cause}")
