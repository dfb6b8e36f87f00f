"""The fields in which a receipt that fails to verify differs from its session's ledger."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from quire.core.errors import QuireError
from quire.core.records import to_json
from quire.receipts.activity import RunSteps
from quire.receipts.building import build_receipt
from quire.receipts.envelope import MAX_BYTES, unverified_predicate
from quire.receipts.ledger_span import LedgerSpan, PrefixDigest
from quire.receipts.receipt import LedgerPart, RunReceipt
from quire.receipts.redaction import ReceiptRedactor, configured_keys
from quire.settings.paths import Paths
from quire.storage.reading import parse_json


def diverged_fields(paths: Paths, path: Path) -> list[str]:
    """Build a run's receipt again from its ledger, and name the fields that differ in the file.

    There are none if the file cannot be parsed, or the run is not where the file says.
    """
    with suppress(OSError, QuireError, ValueError, LookupError, TypeError, OverflowError):
        with path.open("rb") as file:
            claimed = unverified_predicate(file.read(MAX_BYTES))
        rebuilt = _rebuild(paths, path.stem, msgspec.convert(claimed["ledger"], LedgerPart))
        with suppress(msgspec.ValidationError):  # which fills in the fields that are newer than it
            claimed |= parse_json(to_json(msgspec.convert(claimed, RunReceipt)))
        return list(_differences(claimed, parse_json(to_json(rebuilt)), "")) if rebuilt else []
    return []


def _rebuild(paths: Paths, run: str, part: LedgerPart) -> RunReceipt | None:
    ledger = paths.sessions / part.path
    if not (ledger.resolve().is_relative_to(paths.sessions.resolve()) and ledger.is_file()):
        return None
    steps = RunSteps(span := LedgerSpan(ledger, part.start))
    if steps.opened is None or steps.opened.run != run:
        return None
    redact = ReceiptRedactor(configured_keys(paths))
    redact.search_folder(Path(span.header.cwd))
    now = LedgerPart(part.path, part.start, span.end, PrefixDigest(ledger).up_to(span.end))
    return build_receipt(steps, span.header, now, redact)


def _differences(claimed: Any, rebuilt: Any, name: str) -> Iterator[str]:
    if isinstance(claimed, dict) and isinstance(rebuilt, dict):
        for key in rebuilt | claimed:
            yield from _differences(claimed.get(key), rebuilt.get(key), f"{name}.{key}".lstrip("."))
    elif isinstance(claimed, list) and isinstance(rebuilt, list) and len(claimed) == len(rebuilt):
        for at, (one, other) in enumerate(zip(claimed, rebuilt, strict=True)):
            yield from _differences(one, other, f"{name}[{at}]")
    elif claimed != rebuilt:
        yield name
