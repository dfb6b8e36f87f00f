"""A call whose commands run on a node, and the runner that `dispatch` supplies for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from quire.core.events import Listener
from quire.core.process import Runner
from quire.core.records import Record
from quire.core.work import ParentSpan
from quire.settings.paths import Paths
from quire.settings.schema import Settings

if TYPE_CHECKING:
    from quire.project.evidence.assessor import Assessment, CheckAssessor, EndedCommand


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
    parent: ParentSpan
    outputs: Sequence[str]
    record: Callable[[list[Path]], AbstractAsyncContextManager[object]]
    """Saves files for undo, while what came back from a node's copy is written to them."""
    builds: dict[str, dict[str, tuple[int, int]]]
    """The session's whole builds in each copy, which the runner keeps up to date."""


class NodeReport(Record, frozen=True):
    """What came back from a node's copy after a job. `text` is for the model."""

    text: str = ""
    outputs: tuple[str, ...] = ()
    is_complete: bool = True
    """Whether every change that was made there has been made here too."""
    has_failed: bool = False


def has_own_copy(settings: Settings, node: str | None) -> bool:
    """Tell whether a node works in a copy of the project, since it shares no files."""
    name = (node or "").strip().lower()
    return any(each.workdir for each in settings.fleet.nodes if each.id.lower() == name)


class RemoteRunner(Runner, Protocol):
    """A runner for the commands of one `RemoteCall`."""

    call: RemoteCall
    has_copy: bool

    @property
    def report(self) -> NodeReport:
        """What came back from the latest job."""

    def one_job(self, outputs: Sequence[str] = ()) -> AbstractAsyncContextManager[None]:
        """Run the commands inside as one job, and then bring back its changes and `outputs`."""

    async def assess(
        self, assessor: "CheckAssessor", run: "EndedCommand", name: str, added: Sequence[str] = ()
    ) -> "Assessment | None":
        """Assess the latest command of `one_job`, by the files among which it ran."""

    @property
    def facts(self) -> dict[str, str]:
        """Where the latest command ran, and what confined it there."""
