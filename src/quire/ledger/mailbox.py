"""Messages to a session from other processes, which cannot write to its ledger."""

from collections.abc import Iterator
from pathlib import Path

from quire.core.records import new_id, now
from quire.storage.saving import save_atomically


def post(ledger: Path, text: str) -> None:
    """Leave a message beside a session's ledger."""
    name = f"news-{now().replace(':', '')}-{new_id()}.txt"
    save_atomically(ledger.with_name(name), text.encode(errors="replace"))


def collect(ledger: Path) -> Iterator[str]:
    """Yield the waiting messages, oldest first. Each is removed once it has been dealt with."""
    for path in sorted(ledger.parent.glob("news-*.txt")):
        yield path.read_text(errors="replace")
        path.unlink()
