"""Transports: the ways to start a worker process on a node, a module each.

To add one, put a module here that defines a subclass of `Transport`. A node chooses it by the
module's name, as in `transport: NAME`.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from importlib import import_module
from inspect import getmembers, isclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from quire.core.discovery import module_names
from quire.core.errors import QuireError, UsageError, describe_error
from quire.core.process import Launch, Runner, ignore
from quire.core.records import Record, new_id
from quire.core.schema import SchemaError, convert_user_input
from quire.core.text import one_line
from quire.core.work import WorkerOutcome
from quire.dispatch import protocol
from quire.dispatch.allocation import Allocation
from quire.settings.schema import Node, Section

JOB_PREFIX = "quire-"

_HELPER_SECONDS = 15


class WorkerExit(Record, frozen=True):
    """What is known of a worker when its connection ends."""

    status: int | None
    """The exit status of the launched process, or None if Quire gave up on it."""
    stderr: str
    process_group: int | None
    """The worker's own, on its node, if it got as far as its attestation."""
    job: str | None
    age: float = 0
    """The seconds since its attestation."""


class NodeError(QuireError):
    """A node could not be reached, or refused what it was asked."""


class NodeUnreachableError(NodeError):
    """The connection failed, so what was asked may or may not have been done."""


class JobState(Record, frozen=True):
    """What a scheduler says of a job. `state` and `reason` are in its own words."""

    id: str
    phase: Literal["queued", "running", "ended"]
    state: str
    reason: str = ""
    host: str | None = None
    """Where its script runs."""


class JobRequest(Record, frozen=True):
    """What each job on a node asks for, and the most that it can cost, if that is known."""

    resources: str
    core_hours: float | None
    partitions: tuple[str, ...] = ()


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
    job_name = ""
    """The unique name of the job that `launch` makes, as `list_jobs` and `cancel_job` know it."""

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

    def script_errors(self, stderr: str) -> str:
        """Return standard error without the transport's own report of the script's exit status."""
        return stderr

    def is_disconnect(self, status: int) -> bool:
        """Tell whether an exit status is that of a failed connection, and not the worker's."""
        return False

    async def cancel(self, end: WorkerExit) -> bool:
        """Stop a worker that did not end cleanly, and tell whether it is known to be dead.

        If it is not, the connection waits until the worker's lease has run out.
        """
        return False

    @property
    def login(self) -> "Transport":
        """The transport that reaches the node's files at once, without waiting in a queue."""
        return self

    def job_request(self) -> JobRequest:
        """Describe the jobs of a `scheduler`. It and the next three are for batch jobs."""
        raise self._no_batch_jobs()

    async def submit(self, name: str, script: str, log: str) -> str:
        """Hand the scheduler a job that outlives Quire, and return its id, or raise `NodeError`.

        `name` starts with `JOB_PREFIX` and is unique, so that a job whose id was lost can be found.
        The lines of `script` run once, after the node's set-up. `log` is a shell word for the file
        that takes their output, in a folder that exists.
        """
        raise self._no_batch_jobs()

    async def list_jobs(self) -> dict[str, JobState]:
        """Return, by name and in one query, all of Quire's jobs that the scheduler still knows."""
        raise self._no_batch_jobs()

    async def cancel_job(self, name: str) -> None:
        raise self._no_batch_jobs()

    @classmethod
    async def open_allocation(cls, root: Path, runner: Runner) -> Allocation | None:
        """Describe the job that this process runs in, so that its commands can start tasks.

        A worker calls this on the node, if the job's script has set `TRANSPORT_VARIABLE`.
        """
        return None

    def _no_batch_jobs(self) -> NodeError:
        return NodeError(f"The node `{self.node.id}` has no scheduler that takes batch jobs.")

    async def output_of(self, script: str, given: bytes = b"", seconds: float = 60) -> bytes:
        """Run one line of shell at the `login`, and return what it prints, or raise `NodeError`.

        Whatever the user's login scripts print before it is left out.
        """
        login = self.login
        mark = new_id()
        launch = login.launch(f"echo {mark}; echo {mark} >&2; {script}")
        out, err = bytearray(), bytearray()
        try:
            status = await self.runner.run(
                replace(launch, stdin=given, timeout=seconds), out.extend, err.extend
            )
        except TimeoutError:
            raise NodeUnreachableError(f"{self.node.id} gave no answer in {seconds:g} s.") from None
        except OSError as error:
            raise NodeError(f"{self.node.id} cannot be reached: {describe_error(error)}.") from None
        if status == 0:
            return bytes(out.partition(f"{mark}\n".encode())[2])
        said = one_line(err.decode(errors="replace").rpartition(mark)[2][-600:], 600).rstrip(".")
        if login.is_disconnect(status):
            raise NodeUnreachableError(f"The connection to {self.node.id} failed: {said}.")
        raise NodeError(f"On {self.node.id}: {said or f'exit {status}'}.")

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


def open_transport(node: Node, root: Path, runner: Runner) -> Transport:
    """Return a node's transport for the project at `root`, which a node with a `workdir` lacks."""
    return find_transport(node.transport_name)(node, Path("/") if node.workdir else root, runner)
