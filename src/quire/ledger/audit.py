"""The audit log: one line for each decision on a call, in a file for each day."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from quire.core.errors import describe_error
from quire.core.paths import as_path
from quire.core.records import Record, to_json
from quire.ledger.writer import LedgerError
from quire.storage.json_lines import append_line, parse_lines

FORMAT_VERSION = 1


class AuditRecord(Record, frozen=True, tag="tool_call", tag_field="kind"):
    """One decision on a call. `correlation_id` is the call's id; an `ask` precedes its answer."""

    version: int
    ts: str
    session_id: str
    correlation_id: str
    tool: str
    subject: str
    action_class: str
    decision: str
    reasons: tuple[str, ...]
    reason_code: str | None = None
    rule_id: str | None = None
    request_id: str | None = None
    scope: str | None = None
    unsandboxed: bool = False


def read_audit_records(folder: Path, session: str, start: str, end: str) -> Iterator[AuditRecord]:
    """Yield a session's decisions between two times."""
    for path in sorted(folder.glob("*.jsonl")):
        if start[:10] <= path.stem <= end[:10]:
            lines = (line for line in path.read_bytes().splitlines() if session.encode() in line)
            for record in parse_audit_records(lines):
                if record.session_id == session and start <= record.ts <= end:
                    yield record


def parse_audit_records(lines: Iterable[bytes]) -> Iterator[AuditRecord]:
    """Yield the records on these lines, passing over any that is damaged or from a newer Quire."""
    records = parse_lines(lines, AuditRecord)
    return (record for record in records if record.version <= FORMAT_VERSION)


def append_audit_record(folder: Path, record: AuditRecord) -> None:
    """Append a decision to the log of its day."""
    try:
        append_line(as_path(f"{folder}/{record.ts[:10]}.jsonl"), to_json(record))
    except OSError as error:
        raise LedgerError(
            f"Cannot write the audit log: {describe_error(error)}. Make room."
        ) from None
