"""This installation's signing key, and the public keys whose receipts the user accepts."""

import re
from collections.abc import Callable
from contextlib import suppress

import msgspec
from nacl.signing import SigningKey

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record, to_json
from quire.core.text import one_line
from quire.receipts.envelope import key_id
from quire.settings.paths import Paths
from quire.storage.reading import read_stored
from quire.storage.saving import file_lock, save_atomically

FORMAT_VERSION = 1
OWN_SIGNER_NAME = "this installation"


class _PrivateKeyFile(Record, frozen=True):
    version: int
    ed25519: bytes


class _SignersFile(Record, frozen=True):
    version: int
    signers: dict[str, str]


def signing_key(paths: Paths) -> SigningKey:
    """Return the signing key, which is created and trusted at its first use."""
    if not paths.signing_key.exists():
        with file_lock(paths.signing_key):
            if not paths.signing_key.exists():  # else another Quire was quicker
                key = SigningKey.generate()
                update_signers(paths, lambda names: names.update({key_id(key): OWN_SIGNER_NAME}))
                save_atomically(
                    paths.signing_key,
                    to_json(_PrivateKeyFile(FORMAT_VERSION, bytes(key))),
                )
    remedy = "Restore it, or delete it to get a new key"
    seed = read_stored(
        paths.signing_key, _PrivateKeyFile, newest=FORMAT_VERSION, remedy=remedy
    ).ed25519
    try:
        return SigningKey(seed)
    except ValueError:
        raise QuireError(f"{paths.signing_key} is damaged. {remedy}.") from None


def trusted_signers(paths: Paths) -> dict[str, str]:
    """Return the name of each trusted key."""
    own = {}
    with suppress(OSError, QuireError):  # as in the sandbox, which hides the key
        own = {key_id(signing_key(paths)): OWN_SIGNER_NAME} if paths.signing_key.exists() else {}
    return _read_signers(paths) | own


def update_signers(paths: Paths, change: Callable[[dict[str, str]], object]) -> None:
    with file_lock(paths.signers):
        change(names := _read_signers(paths))
        save_atomically(
            paths.signers, msgspec.json.format(to_json(_SignersFile(FORMAT_VERSION, names))) + b"\n"
        )


def parse_public_key(text: str) -> str:
    """Return a public key as a person gave it, in the form that envelopes have."""
    if not re.fullmatch(r"[0-9a-f]{64}", key := "".join(text.split()).lower()):
        raise UsageError(
            f"`{one_line(text, 24)}` is not a public key, which is 64 hex digits. "
            "Ask the signer for what `quire receipt key` prints."
        )
    return key


def _read_signers(paths: Paths) -> dict[str, str]:
    if not paths.signers.exists():
        return {}
    remedy = "Mend it, or delete it and trust the keys again"
    return read_stored(paths.signers, _SignersFile, newest=FORMAT_VERSION, remedy=remedy).signers
