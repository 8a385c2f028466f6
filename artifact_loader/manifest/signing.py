"""Ed25519 signatures of manifests. It is imported only when one is made or checked."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Sequence
from contextlib import ExitStack, suppress

from artifact_loader.extras import needing
from artifact_loader.files import writing_output
from artifact_loader.manifest import SIGNATURE_FILE, SIGNATURE_SUFFIX, Manifest, parse_manifest
from kernel_meta.errors import InputError, IntegrityError
from kernel_meta.userfiles import read_text

with needing("sign", "signing, exporting a signed manifest, or ARTIFACT_LOADER_TRUSTED_KEYS"):
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric import ed25519

_KEY_PREFIX = "ed25519:"
_PUBLIC_PEM = "-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----"
# This keeps a signature that the same key made for another purpose from passing for one of ours.
_CONTEXT = b"artifact-loader manifest 1\n"


def check_signature(manifest: Manifest, trusted_keys: Sequence[str]) -> str:
    """Returns the trusted key that signed the manifest. Raises IntegrityError if none did."""
    if manifest.members:
        keys = [check_signature(member, trusted_keys) for member in manifest.members]
        if manifest.pins != {k: v for one in manifest.members for k, v in one.pins.items()}:
            raise IntegrityError(f"{manifest.path} was altered after it was signed")
        return ", ".join(dict.fromkeys(keys))
    trusted = {_key_text(key) for setting in trusted_keys for key in _public_keys(setting)}
    signed = [name for name, _ in _signatures(manifest.signatures)]
    if not signed:
        raise IntegrityError(
            f"{manifest.path} is not signed, and ARTIFACT_LOADER_TRUSTED_KEYS is set; "
            "sign it with `artifact-sync sign`"
        )
    if trusted.isdisjoint(signed):
        signers = ", ".join(signed[:4])
        raise IntegrityError(f"{manifest.path} is signed by {signers}, and by no trusted key")
    # A caller may have changed the pins of a manifest after reading it.
    is_as_read = parse_manifest(manifest.text, manifest.path).pins == manifest.pins
    if is_as_read and (valid := valid_signatures(manifest, trusted)):
        return next(iter(valid))
    raise IntegrityError(f"{manifest.path} was altered after it was signed, or its signature was")


def valid_signatures(manifest: Manifest, only: Container[str] | None = None) -> dict[str, str]:
    """Returns the line of each signature that fits the text, by its key."""
    valid = {}
    for name, signature in _signatures(manifest.signatures):
        if only is None or name in only:
            with suppress(InvalidSignature):
                _public_keys(name)[0].verify(bytes.fromhex(signature), _message(manifest))
                valid[name] = f"{name} {signature}\n"
    return valid


def sign_manifest(manifest: Manifest, key_path: str) -> str:
    """Keeps the signatures of other keys that are still valid. Returns the public key."""
    from cryptography.hazmat.primitives import serialization

    try:
        key = serialization.load_pem_private_key(read_text(key_path).encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ed25519.Ed25519PrivateKey):
        raise InputError(f"{key_path} is not an unencrypted Ed25519 private key in PEM form")
    signatures, signer = valid_signatures(manifest), _key_text(key.public_key())
    signatures[signer] = f"{signer} {key.sign(_message(manifest)).hex()}\n"
    with writing_output(manifest.path + SIGNATURE_SUFFIX, *SIGNATURE_FILE) as file:
        file.write("".join(sorted(signatures.values())).encode())
    return signer


def create_key(path: str) -> str:
    """Writes the private key, for its owner alone, and PATH.pub. Returns the public key."""
    from cryptography.hazmat.primitives import serialization as forms

    key, pem = ed25519.Ed25519PrivateKey.generate(), forms.Encoding.PEM
    private = key.private_bytes(pem, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    public = key.public_key().public_bytes(pem, forms.PublicFormat.SubjectPublicKeyInfo)
    # Even a key that we made earlier cannot be made again.
    with ExitStack() as undo:
        for name, data, mode in ((path, private, 0o600), (f"{path}.pub", public, 0o666)):
            try:
                descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except FileExistsError:
                raise InputError(f"{name} exists, and a key is never overwritten") from None
            undo.callback(os.unlink, name)
            with open(descriptor, "wb") as file:
                file.write(data)
        undo.pop_all()
    return _key_text(key.public_key())


def _public_keys(setting: str) -> list[ed25519.Ed25519PublicKey]:
    """Reads `ed25519:HEX`, or every Ed25519 public key of a PEM file."""
    with suppress(ValueError, InputError, UnsupportedAlgorithm):
        if setting.lower().startswith(_KEY_PREFIX):
            raw = bytes.fromhex(setting[len(_KEY_PREFIX) :])
            return [ed25519.Ed25519PublicKey.from_public_bytes(raw)]

        from cryptography.hazmat.primitives.serialization import load_pem_public_key

        blocks = re.findall(_PUBLIC_PEM, read_text(os.path.expanduser(setting)))
        keys = [load_pem_public_key(block.encode()) for block in blocks]
        if found := [key for key in keys if isinstance(key, ed25519.Ed25519PublicKey)]:
            return found
    raise InputError(
        f"ARTIFACT_LOADER_TRUSTED_KEYS: {setting} is no Ed25519 public key, nor a file of some"
    )


def _key_text(key: ed25519.Ed25519PublicKey) -> str:
    return _KEY_PREFIX + key.public_bytes_raw().hex()


def _signatures(text: str) -> list[tuple[str, str]]:
    return re.findall(r"(ed25519:[0-9a-f]{64})\s+([0-9a-f]{128})", text.lower())


def _message(manifest: Manifest) -> bytes:
    """The text has no BOM and only LF, so a checkout on Windows leaves a signature valid."""
    return _CONTEXT + manifest.text.rstrip("\n").encode()
