"""Reading the session logs of Quire and of other agents."""

import json
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from quire.core.errors import describe_error
from quire.core.messages import AssistantMessage
from quire.core.text import format_count
from quire.ledger.entries import MessageEntry, ToolReturned
from quire.ledger.logs import claude_code, codex, mini_swe_agent, pi
from quire.ledger.logs.files import UnreadableLogError, log_files, read_log_bytes
from quire.ledger.reader import LedgerReader
from quire.ledger.trajectory import Trajectory, TrajectoryBuilder
from quire.storage.reading import decode_text, read_text

__all__ = ["UnreadableLogError", "log_files", "read_log"]


def read_log(path: Path) -> Trajectory:
    """Detect a log's format by its content and read it, or raise `UnreadableLogError`."""
    builder = TrajectoryBuilder()
    data, is_compressed = read_log_bytes(path)
    try:
        records = _parse_records(decode_text(data), builder)
        if is_compressed and records and _is_ledger(records[0]):
            raise UnreadableLogError(f"{path} is a compressed session of Quire. Unpack it first.")
        _read_by_format(path, records, builder)
    except OSError as error:
        raise UnreadableLogError(f"{describe_error(error)}.") from None
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise UnreadableLogError(f"{path} has a record of an unknown shape ({error!r}).") from None
    trace = builder.build(str(path))
    if not any(isinstance(entry.message, AssistantMessage) for entry in trace.entries):
        raise UnreadableLogError(
            f"{path} holds no session of Quire, Clio, Claude Code, Codex, pi or mini-swe-agent."
        )
    return trace


def _parse_records(text: str, builder: TrajectoryBuilder) -> list[dict[str, Any]]:
    """Parse one document, or one on each line. Damaged lines are left out, with a warning."""
    whole = _parse_or_none(text)
    lines = (line for line in text.split("\n") if line.strip())
    values = [whole] if whole else list(map(_parse_or_none, lines))
    records = [value for value in values if isinstance(value, dict)]
    if damaged := len(values) - len(records):
        builder.warn(f"{format_count(damaged, 'damaged line')} could not be read")
    return records


def _is_ledger(first: dict[str, Any]) -> bool:
    return first.get("kind") == "quireSession"


def _parse_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _read_by_format(path: Path, records: list[dict[str, Any]], builder: TrajectoryBuilder) -> None:
    first = records[0] if records else {}
    if _is_ledger(first):
        _read_ledger(LedgerReader(path), builder)
    elif "messages" in first:
        mini_swe_agent.read(first, builder)
    elif any("turnId" in record for record in records):
        meta = path.with_name("meta.json")
        metadata = _parse_or_none(read_text(meta)) if meta.is_file() else None
        leaf = metadata.get("pinnedLeafTurnId") if isinstance(metadata, dict) else None
        pi.read_clio(records, builder, leaf)
    elif first.get("type") == "session":
        pi.read(records, builder)
    elif "payload" in first:
        codex.read(records, builder)
    else:
        claude_code.read(records, builder)


def _read_ledger(ledger: LedgerReader, builder: TrajectoryBuilder) -> None:
    builder.root = ledger.header.cwd
    for entry in ledger.branch():
        if isinstance(entry, MessageEntry) and isinstance(entry.message, AssistantMessage):
            # The server's counts were of requests that the replay will not send.
            builder.add(MessageEntry(replace(entry.message, usage=None)))
        elif isinstance(entry, MessageEntry | ToolReturned):
            builder.add(entry)
