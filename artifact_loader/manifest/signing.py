"""Ed25519 signatures of manifests. Imported only to sign, or once a trusted key is set."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from artifact_loader.extras import needing
from artifact_loader.files import writing_output
from artifact_loader.manifest import SIGNATURE_SUFFIX, Manifest, parse_manifest, read_signatures
from kernel_meta.errors import InputError, IntegrityError
from kernel_meta.userfiles import read_text

with needing("sign", "signing manifests or checking them against ARTIFACT_LOADER_TRUSTED_KEYS"):
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric import ed25519

_KEY_PREFIX = "ed25519:"
# So that a signature which the same key made for another purpose never passes for one of ours.
_CONTEXT = b"artifact-loader manifest 1\n"


def check_signature(manifest: Manifest, trusted_keys: Sequence[str]) -> str:
    """The trusted key that signed the manifest. Raises IntegrityError if none did."""
    if manifest.members:
        keys = [check_signature(member, trusted_keys) for member in manifest.members]
        if manifest.pins != {k: v for one in manifest.members for k, v in one.pins.items()}:
            raise IntegrityError(f"{manifest.path} was altered after it was signed")
        return ", ".join(dict.fromkeys(keys))
    trusted = {_key_text(key): key for key in map(_public_key, trusted_keys)}
    signed = list(_signatures(read_signatures(manifest)))
    if not signed:
        raise IntegrityError(
            f"{manifest.path} is not signed, and ARTIFACT_LOADER_TRUSTED_KEYS is set; "
            "sign it with `artifact-sync sign`"
        )
    if trusted.keys().isdisjoint(name for name, _ in signed):
        signers = ", ".join(name for name, _ in signed[:4])
        raise IntegrityError(f"{manifest.path} is signed by {signers}, and by no trusted key")
    # A caller may have changed the pins of a manifest after reading it.
    if parse_manifest(manifest.text, manifest.path).pins == manifest.pins:
        for name, signature in signed:
            if name in trusted and _is_valid(trusted[name], signature, manifest):
                return name
    raise IntegrityError(f"{manifest.path} was altered after it was signed, or its signature was")


def sign_manifest(manifest: Manifest, key_path: str) -> str:
    """Keeps the signatures of other keys that are still valid. Returns the public key."""
    from cryptography.hazmat.primitives import serialization

    try:
        key = serialization.load_pem_private_key(read_text(key_path).encode(), password=None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ed25519.Ed25519PrivateKey):
        raise InputError(f"{key_path} is not an unencrypted Ed25519 private key in PEM form")
    signatures = {
        name: signature
        for name, signature in _signatures(read_signatures(manifest))
        if _is_valid(_public_key(name), signature, manifest)
    }
    signer = _key_text(key.public_key())
    signatures[signer] = key.sign(_message(manifest))
    with writing_output(manifest.path + SIGNATURE_SUFFIX) as file:
        file.writelines(
            f"{name} {signatures[name].hex()}\n".encode() for name in sorted(signatures)
        )
    return signer


def create_key(path: str) -> str:
    """Writes the private key, for its owner alone, and PATH.pub. Returns the public key."""
    from cryptography.hazmat.primitives import serialization as forms

    key, pem = ed25519.Ed25519PrivateKey.generate(), forms.Encoding.PEM
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise InputError(f"{path} exists, and a key is never overwritten") from None
    with open(descriptor, "wb") as file:
        file.write(key.private_bytes(pem, forms.PrivateFormat.PKCS8, forms.NoEncryption()))
    with writing_output(f"{path}.pub") as public:
        public.write(key.public_key().public_bytes(pem, forms.PublicFormat.SubjectPublicKeyInfo))
    return _key_text(key.public_key())


def _public_key(setting: str) -> ed25519.Ed25519PublicKey:
    """From `ed25519:HEX` or the path of a PEM file."""
    with suppress(ValueError, InputError):
        if setting.lower().startswith(_KEY_PREFIX):
            raw = bytes.fromhex(setting[len(_KEY_PREFIX) :])
            return ed25519.Ed25519PublicKey.from_public_bytes(raw)

        from cryptography.hazmat.primitives.serialization import load_pem_public_key

        key = load_pem_public_key(read_text(os.path.expanduser(setting)).encode())
        if isinstance(key, ed25519.Ed25519PublicKey):
            return key
    raise InputError(
        f"ARTIFACT_LOADER_TRUSTED_KEYS: {setting} is no Ed25519 public key, nor a file of one"
    )


def _key_text(key: ed25519.Ed25519PublicKey) -> str:
    return _KEY_PREFIX + key.public_bytes_raw().hex()


def _signatures(text: str) -> Iterator[tuple[str, bytes]]:
    for name, signature in re.findall(r"(ed25519:[0-9a-f]{64})\s+([0-9a-f]{128})", text.lower()):
        yield name, bytes.fromhex(signature)


def _is_valid(key: ed25519.Ed25519PublicKey, signature: bytes, manifest: Manifest) -> bool:
    try:
        key.verify(signature, _message(manifest))
    except InvalidSignature:
        return False
    return True


def _message(manifest: Manifest) -> bytes:
    """The text has no BOM and only LF, so a checkout on Windows leaves a signature valid."""
    return _CONTEXT + manifest.text.rstrip("\n").encode()
