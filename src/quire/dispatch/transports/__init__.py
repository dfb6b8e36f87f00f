"""Transports: the ways to start a worker process on a node, a module each.

To add one, put a module here that defines a subclass of `Transport`. A node chooses it by the
module's name, as in `transport: NAME`.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from importlib import import_module
from inspect import getmembers, isclass
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from quire.core.discovery import module_names
from quire.core.errors import UsageError
from quire.core.process import Launch, Runner, ignore
from quire.core.records import Record
from quire.core.schema import SchemaError, convert_user_input
from quire.core.work import WorkerOutcome
from quire.dispatch import protocol
from quire.settings.schema import Node, Section

_HELPER_SECONDS = 15


class WorkerExit(Record, frozen=True):
    """What is known of a worker when its connection ends."""

    status: int | None
    """The exit status of the launched process, or None if Quire gave up on it."""
    stderr: str
    process_group: int | None
    """The worker's own, on its node, if it got as far as its attestation."""
    job: str | None


class Transport(ABC):
    """Starts one worker process on a node, and carries its three standard streams.

    Only `launch` is required. The handshake, the lease and the time limits are the connection's.
    """

    options_type: ClassVar[type[Section]] = Section
    """The shape of the node's `options`, which are checked against it."""
    scheduler: ClassVar[str | None] = None
    """The name of the batch system in whose queue a worker waits, if there is one.

    Such work goes only where it is pinned, takes no slot, and is not timed until the launched
    script writes a `protocol.Placed` frame.
    """
    is_remote: ClassVar[bool] = False
    """Whether scripts run on another machine, beyond Quire's environment and signals."""

    def __init__(self, node: Node, root: Path, runner: Runner) -> None:
        """Raise `UsageError` if the node's settings do not suit this transport."""
        self.node = node
        self.root = root
        self.runner = runner
        try:
            self.options: Any = convert_user_input(node.options, self.options_type)
        except SchemaError as error:
            raise UsageError(f"The `options` of the node `{node.id}`: {error}") from None

    @abstractmethod
    def launch(self, script: str) -> Launch:
        """Return the local process that runs one line of shell on the node."""

    def find_job(self, placed: protocol.Placed | None, stderr: str) -> str | None:
        """Return the scheduler's id for the job. `placed` is None if it never left the queue."""
        return placed.job if placed else None

    def explain_exit(self, stderr: str) -> tuple[WorkerOutcome, str] | None:
        """Return the outcome and the reason, if the transport says that it ended the worker."""
        return None

    def is_disconnect(self, status: int) -> bool:
        """Tell whether an exit status is that of a failed connection, and not the worker's."""
        return False

    async def cancel(self, end: WorkerExit) -> bool:
        """Stop a worker that did not end cleanly, and tell whether it is known to be dead.

        If it is not, the connection waits until the worker's lease has run out.
        """
        return False

    async def run_script(self, script: str) -> bool:
        """Run a short helper script on the node, and tell whether it succeeded."""
        launch = replace(self.launch(script), timeout=_HELPER_SECONDS)
        with suppress(OSError):  # which includes a timeout
            return await self.runner.run(launch, ignore) == 0
        return False


def find_transport(name: str) -> type[Transport]:
    """Return the transport that the module of this name defines, or raise `UsageError`."""
    if name not in (names := module_names(__name__)):
        raise UsageError(f"There is no transport `{name}`. Choose one of: {', '.join(names)}.")
    module = import_module(f"{__name__}.{name}")
    for _, found in getmembers(module, isclass):
        if issubclass(found, Transport) and found.__module__ == module.__name__:
            return found
    raise UsageError(f"{module.__file__} defines no subclass of `Transport`. Add one.")
