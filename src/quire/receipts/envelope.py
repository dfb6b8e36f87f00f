"""An in-toto Statement in a DSSE envelope, signed with Ed25519.

A signature's `keyid` is the public key itself, in hex. So a change can be told from a signer who
is not trusted, and whether to trust the key is a separate question.
"""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec
from nacl.exceptions import BadSignatureError
from nacl.signing import SigningKey, VerifyKey

from quire.core.errors import QuireError
from quire.core.records import Record, to_json
from quire.core.text import MB, format_size, one_line
from quire.storage.reading import parse_json

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
MAX_BYTES = 16 * MB

_UNREADABLE = (ValueError, RecursionError)


class Predicate(Protocol):
    """The content of a statement, such as a run's receipt. `TYPE` names its kind."""

    TYPE: ClassVar[str]

    @property
    def subjects(self) -> Mapping[str, Mapping[str, str]]:
        """The digests of each thing that the statement is about."""


_P = TypeVar("_P", bound=Predicate)
_T = TypeVar("_T")


class BadReceiptError(QuireError):
    """A receipt that cannot be used. The message continues its name, as in "… is damaged"."""


class _Signature(Record, frozen=True):
    sig: str
    keyid: str = ""


class _Envelope(Record, frozen=True):
    payload_type: str
    payload: str
    signatures: list[_Signature]


class _Statement(Record, frozen=True):
    type: str = msgspec.field(name="_type")
    predicate_type: str
    predicate: msgspec.Raw


class SignedStatement(Record, frozen=True):
    """A statement, with the keys whose signatures of it are valid."""

    statement: bytes
    signers: tuple[str, ...]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.statement).hexdigest()

    @property
    def kind(self) -> str:
        statement = _decode(self.statement, _Statement)
        return statement.predicate_type if statement.type == STATEMENT_TYPE else statement.type

    def read(self, kind: type[_P]) -> _P:
        """Return the predicate, or raise `BadReceiptError` if it is of another kind."""
        if self.kind != kind.TYPE:
            raise BadReceiptError(
                f"is of the kind `{one_line(self.kind, 80)}`, not `{kind.TYPE}`. "
                "If a newer Quire wrote it, upgrade"
            )
        return _decode(_decode(self.statement, _Statement).predicate, kind)


def key_id(key: SigningKey) -> str:
    return bytes(key.verify_key).hex()


def sign(predicate: Predicate, key: SigningKey) -> tuple[bytes, SignedStatement]:
    """Return the envelope, as one line, and what it holds."""
    statement: dict[str, Any] = {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": name, "digest": each} for name, each in predicate.subjects.items()],
        "predicateType": predicate.TYPE,
        "predicate": predicate,
    }
    payload = to_json(statement)
    made = key.sign(_signed_bytes(payload)).signature
    signature = _Signature(base64.b64encode(made).decode(), key_id(key))
    envelope = _Envelope(PAYLOAD_TYPE, base64.b64encode(payload).decode(), [signature])
    return to_json(envelope) + b"\n", SignedStatement(payload, (signature.keyid,))


def open_envelope(data: bytes) -> SignedStatement:
    """Check an envelope's signatures, or raise `BadReceiptError`."""
    if len(data) > MAX_BYTES:
        raise BadReceiptError(f"is over {format_size(MAX_BYTES)}, so it is not a receipt")
    try:
        envelope = msgspec.json.decode(data.decode("utf-8-sig"), type=_Envelope)
        payload = _from_base64(envelope.payload)
    except _UNREADABLE as error:
        raise BadReceiptError(f"is damaged, or is not a DSSE envelope ({error})") from None
    signers = tuple(each.keyid for each in envelope.signatures[:16] if _is_valid(each, payload))
    if envelope.payload_type != PAYLOAD_TYPE or not signers:
        raise BadReceiptError("has been changed: no signature in it fits its content")
    return SignedStatement(payload, signers)


def unverified_predicate(data: bytes) -> Any:
    """Return what an envelope claims, whatever its signatures, or raise `ValueError`."""
    statement = parse_json(_from_base64(parse_json(data, _Envelope).payload), _Statement)
    return parse_json(bytes(statement.predicate))


def _is_valid(signature: _Signature, payload: bytes) -> bool:
    try:
        key = VerifyKey(bytes.fromhex(signature.keyid))
        key.verify(_signed_bytes(payload), _from_base64(signature.sig))
    except (BadSignatureError, ValueError):
        return False
    return True


def _signed_bytes(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def _from_base64(text: str) -> bytes:
    """Decode either base64 alphabet, since DSSE allows both."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/"), validate=True)


def _decode(data: bytes | msgspec.Raw, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except _UNREADABLE as error:
        raise BadReceiptError(f"is signed, but is not a receipt ({error})") from None
