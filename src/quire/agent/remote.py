"""How a call's commands are run on another machine, which a higher layer supplies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from quire.core.events import Listener
from quire.core.process import Runner
from quire.core.records import Record
from quire.settings.paths import Paths
from quire.settings.schema import Settings


class RemoteCall(Record, frozen=True):
    """A call that is to run on a node, with the limits that it would have here."""

    node: str
    root: Path
    session: str
    project: Path
    guarded: Sequence[Path]
    write_roots: Sequence[Path] | None
    paths: Paths
    settings: Settings
    runner: Runner
    emit: Listener


class RemoteRunner(Runner, Protocol):
    """A runner for the commands of one `RemoteCall`."""

    @property
    def facts(self) -> dict[str, str]:
        """Where the latest command ran, and what confined it there."""
