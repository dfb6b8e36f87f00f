"""Verification of a receipt: its signature, its signer, and the ledger that it covers."""

from pathlib import Path
from typing import Literal, get_args

from quire.core.records import Record
from quire.receipts.envelope import BadReceiptError, SignedStatement
from quire.receipts.index import read_envelope, read_receipt
from quire.receipts.keys import trusted_signers
from quire.receipts.ledger_span import PrefixDigest
from quire.receipts.receipt import BoundaryVerdict, CommitReceipt, RunReceipt
from quire.settings.paths import Paths

Statement = RunReceipt | CommitReceipt | BoundaryVerdict
Aspect = Literal["signature", "signer", "ledger", "receipt", "tree", "trailers"]


class VerifiedAspect(Record, frozen=True, omit_defaults=False):
    """The result of one part of a verification. `holds` is None if it cannot be checked here."""

    aspect: Aspect
    holds: bool | None
    text: str


class ReceiptVerdict(Record, frozen=True):
    """The result of verifying a receipt. It has the `receipt` only if the signature is valid."""

    aspects: list[VerifiedAspect]
    receipt: Statement | None = None
    signed: SignedStatement | None = None

    @property
    def faults(self) -> list[str]:
        return [point.text for point in self.aspects if point.holds is False]


def verify_file(paths: Paths, path: Path) -> ReceiptVerdict:
    receipt: Statement
    try:
        if path.parent.resolve() == paths.receipts.resolve():
            receipt, signed = read_receipt(path)
        else:
            signed = read_envelope(path)
            kinds = (kind for kind in get_args(Statement) if signed.kind == kind.TYPE)
            receipt = signed.read(next(kinds, RunReceipt))
    except BadReceiptError as error:
        return ReceiptVerdict([VerifiedAspect("signature", False, f"{path} {error}.")])
    points = verify_signature(paths, signed, f"Receipt {path.stem[:24]}")
    if isinstance(receipt, RunReceipt):
        points.append(verify_ledger(paths, receipt))
    return ReceiptVerdict(points, receipt, signed)


def verify_signature(paths: Paths, signed: SignedStatement, name: str) -> list[VerifiedAspect]:
    trusted = trusted_signers(paths)
    key = signed.signers[0]
    if known := next((each for each in signed.signers if each in trusted), None):
        signer = VerifiedAspect("signer", True, f"Signed by {trusted[known]} ({known[:16]}…).")
    else:
        advice = "If its owner confirms that key, add it with `quire receipt trust KEY`."
        signer = VerifiedAspect("signer", False, f"The signer {key} is not trusted. {advice}")
    return [VerifiedAspect("signature", True, f"{name} is as it was signed."), signer]


def verify_ledger(
    paths: Paths, receipt: RunReceipt, digest: PrefixDigest | None = None
) -> VerifiedAspect:
    """Verify a run's ledger. The runs of a session may share a `digest`, to read it only once."""
    ledger = paths.sessions / receipt.ledger.path
    if not ledger.is_file():
        return VerifiedAspect("ledger", None, "The session is not on this machine.")
    if (digest or PrefixDigest(ledger)).up_to(receipt.ledger.end) != receipt.ledger.sha256:
        return VerifiedAspect("ledger", False, f"The ledger {ledger} has been changed since.")
    return VerifiedAspect("ledger", True, "The session's ledger is as it was then.")
