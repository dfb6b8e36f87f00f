"""What workers need from whoever starts them: a session, or the command line."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

from quire.agent.receipt_writer import ReceiptWriter
from quire.core.commands import Answer
from quire.core.effects import Grant
from quire.core.errors import QuireError
from quire.core.events import ApprovalRequested, Listener
from quire.core.fetch_scope import FetchScope
from quire.core.model import ModelInfo
from quire.core.process import Runner, ignore
from quire.core.records import Record
from quire.core.tool import ToolCapability
from quire.core.work import ParentSpan
from quire.dispatch.channel import PrestartedWorker
from quire.dispatch.nodes import NodePool
from quire.dispatch.protocol import RemoteSetup, Spec
from quire.ledger.entries import Protected, WorkerRunEnded, WorkerRunStarted
from quire.settings.paths import Paths
from quire.settings.schema import ModelRole, Settings


class ParentPermissions(Record, frozen=True):
    """What the parent may do now, and so the most that a worker may.

    `api_key` goes only to the `key_target`, if one is named.
    """

    settings: Settings
    route: ModelRole
    api_key: str | None = None
    key_target: str | None = None
    grants: tuple[Grant, ...] = ()
    protected: tuple[Protected, ...] = ()
    write_roots: tuple[str, ...] | None = None
    spent_usd: float = 0
    session: str | None = None
    run: str | None = None


async def _return_none(*_: object) -> None:
    return None


async def _refuse_setup(command: str, _: Path) -> None:
    raise QuireError(f"`{command}` can be run only from a session.")


class DispatchContext(Record, frozen=True):
    """The services that dispatching needs from its parent session."""

    paths: Paths
    root: Path
    runner: Runner
    prestarted: PrestartedWorker
    pool: NodePool
    receipt_writer: ReceiptWriter
    emit: Listener
    permissions: Callable[[], ParentPermissions]
    tools: Mapping[str, ToolCapability]
    """The capability of each tool that a recipe could name."""
    command_tools: frozenset[str]
    """The tools that run programs, which a candidate with no sandbox may not have."""
    remote_setup: Callable[[Spec, ModelInfo], RemoteSetup]
    """Gathers the user's files for a worker in a node's copy, or raises `QuireError`."""
    ask_approval: Callable[[ApprovalRequested], Awaitable[Answer | None]] = _return_none
    """Asks the user about a call, or returns None if there is nobody to ask."""
    run_setup: Callable[[str, Path], Awaitable[None]] = _refuse_setup
    """Runs a command that can write only to a folder, or raises `QuireError`."""
    is_guarded: Callable[[Path], bool] = lambda _: True
    """Tells whether the parent may not write to a path."""
    fetch_scope: Callable[[], FetchScope] = FetchScope
    """Gives what the parent may fetch unasked."""
    redact: Callable[[str], str] = str
    """Takes keys out of a text."""
    has_sandbox: Callable[[], Awaitable[object]] = _return_none
    record: Callable[[WorkerRunStarted | WorkerRunEnded], object] = ignore
    notify_model: Callable[[str], object] = ignore
    track_changes: Callable[[], AbstractAsyncContextManager[ParentSpan | None]] = nullcontext
    """Held while the model's workers run, so that their changes belong to its turn."""
    record_changes: Callable[[list[Path]], AbstractAsyncContextManager[object]] = nullcontext
    """Held while Quire itself changes these files for the model."""
