"""News for a session from another process, which cannot write to its ledger."""

from collections.abc import Iterator
from pathlib import Path

from quire.core.records import new_id, now
from quire.storage.saving import save


def post(ledger: Path, text: str) -> None:
    save(
        ledger.with_name(f"news-{now().replace(':', '')}-{new_id()}.txt"),
        text.encode(errors="replace"),
    )


def collect(ledger: Path) -> Iterator[str]:
    """Yield what is waiting, oldest first. Each is removed once it has been dealt with."""
    for path in sorted(ledger.parent.glob("news-*.txt")):
        yield path.read_text(errors="replace")
        path.unlink()
