"""The job of a served target: submitting it, waiting until it answers, its state, and ending it."""

import asyncio
import re
import secrets
import time
from contextlib import AsyncExitStack, aclosing, suppress
from importlib.resources import files
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from quire.core.errors import ModelError, UsageError
from quire.core.events import Listener, Notice, Progress
from quire.core.process import Runner
from quire.core.records import new_id
from quire.core.text import format_duration, one_line
from quire.dispatch.nodes import find_node
from quire.dispatch.serving.launches import NAME_PREFIX, VERSION, LaunchFile, ServerLaunch
from quire.dispatch.serving.tunnel import NOT_LISTENING, Tunnel
from quire.dispatch.site_limits import room_for_job
from quire.dispatch.transports import JobState, NodeError, Transport, find_transport, open_transport
from quire.dispatch.workdir import in_workdir
from quire.models.runtimes import EMBEDDED, RUNTIMES
from quire.settings.paths import Paths
from quire.settings.schema import Node, Serve, Settings, Target
from quire.settings.site import SERVED, local_site
from quire.storage.owners import is_alive, this_process

MAX_FAILURES = 3

_LONGEST_POLL_SECONDS = 30
_OUTAGE_SECONDS = 600  # above the five minutes that a scheduler may take to give a node up
_LOG_LINES = 20
_HOLDING_SECONDS = 600
"""How long a worker may hold nodes while its model is queued on the same cluster."""
_KEY_AS_ARGUMENT = re.compile(r"""(?<!\S)--[\w-]+(=|[ \t]|\\\n)+["']?(\S+=)?["']?\$\{?API_KEY\b""")


def check_serve(settings: Settings, target: Target) -> tuple[Serve, Node]:
    """Return a target's `serve` and its node, or raise `UsageError` if they cannot work."""
    serve = target.serve
    assert serve
    local_site().require_target(target.id, SERVED)
    node = find_node(settings.fleet, serve.node)
    runtime = RUNTIMES[target.runtime]
    if target.url:
        fault = "has both `url` and `serve`. Remove one"
    elif runtime.is_cloud or runtime.id == EMBEDDED:
        fault = f"cannot serve the runtime `{runtime.id}`. Name its server's, such as vllm"
    elif not (node and find_transport(node.transport_name).scheduler):
        fault = f"is served on `{serve.node}`, which has no scheduler. Name a node with `slurm`"
    elif not serve.command.strip():
        fault = "has an empty `serve.command`. Give the command that starts its server"
    elif _KEY_AS_ARGUMENT.search(serve.command):
        fault = (
            "passes $API_KEY as an argument, which every user of the node can see. vLLM and "
            "llama.cpp get the key without that. For another server, put `NAME=$API_KEY` before "
            "the program, or give it $API_KEY_FILE"
        )
    else:
        return serve, node
    raise UsageError(f"Target `{target.id}` {fault}.")


class LaunchedJob:
    """The job of one launch, and its folder on the node."""

    def __init__(self, launch: ServerLaunch, paths: Paths, runner: Runner) -> None:
        self.launch = launch
        self.listing: dict[str, JobState] = {}
        """All of Quire's jobs on its cluster, when its `state` was last asked."""
        self.transport: Transport = open_transport(launch.node, Path("/"), runner)
        self.folder = (
            in_workdir(launch.node, "servers", launch.name)
            if launch.node.workdir
            else quote(str(paths.served_models / launch.name))
        )

    def __str__(self) -> str:
        return f"job {self.launch.job or self.launch.name} on {self.launch.node.id}"

    @property
    def title(self) -> str:
        """Its name at the start of a sentence."""
        return "J" + str(self)[1:]

    async def state(self) -> JobState | None:
        self.listing = await self.transport.list_jobs()
        if state := self.listing.get(self.launch.name):
            self.launch = replace(self.launch, job=state.id)  # its submitter may have been killed
        return state

    async def submit(self, idle_seconds: float) -> str:
        """Send the key and the command as private files, and return the id of the new job."""
        program = files(__package__).joinpath("gateway.py").read_text("utf-8")
        script = f"cd; exec python3 -I - {self.folder} {idle_seconds} <<'GATEWAY'\n{program}GATEWAY"
        async with room_for_job(self.transport, self.launch.name):
            await self.transport.output_of(
                f"umask 077 && mkdir -p {self.folder} && cd {self.folder} && read -r key && "
                'cat > command && echo "$key" > key',
                f"{self.launch.key}\n{self.launch.command}\n".encode(),
            )
            return await self.transport.submit(self.launch.name, script, f"{self.folder}/log")

    async def read_ending(self) -> tuple[bool, str]:
        """Return whether the server ever answered, and the end of its log."""
        output = await self.transport.output_of(
            f"cd {self.folder} || exit 0; test -e ready && printf ready; echo; "
            f"tail -n {_LOG_LINES} log | tail -c 4000"
        )
        ready, _, log = output.decode(errors="replace").partition("\n")
        log = log.replace(self.launch.key, "[hidden]").strip()
        return bool(ready), f"The end of its log:\n{log}" if log else "It left no log."

    async def remove_folder(self) -> None:
        with suppress(NodeError):
            await self.transport.output_of(f"rm -rf {self.folder}")


async def describe_job(paths: Paths, target: str, runner: Runner) -> str:
    """Say what a served target's job is doing, or raise `NodeError`. Nothing is started."""
    if not (launch := LaunchFile(paths, target).load()):
        return "not running"
    job = LaunchedJob(launch, paths, runner)
    state = await job.state()
    if state is None or state.phase == "ended":
        return "not running" + (f" ({job}: {state.state})" if state else "")
    detail = state.reason if state.phase == "queued" else state.host
    return f"{job} is {state.phase}" + (f" ({detail})" if detail else "")


async def stop_job(paths: Paths, target: str, runner: Runner) -> str | None:
    """End a target's job and forget its launch. Return the job's description if it was alive."""
    file = LaunchFile(paths, target)
    # The record goes first, so that a session which loses the job does not start another.
    while (launch := file.load()) and not file.swap(launch, None):
        pass
    if not launch:
        return None
    job = LaunchedJob(launch, paths, runner)
    try:
        state = await job.state()
        await job.transport.cancel_job(launch.name)
    except BaseException as error:
        file.swap(None, launch)
        if isinstance(error, NodeError):
            raise NodeError(
                f"{error} {job.title} may still run. If that node is gone, delete {file.path}."
            ) from None
        raise
    await job.remove_folder()
    return str(job) if state and state.phase != "ended" else None


class JobWaiter:
    """One wait for a target's server: it finds or submits the job, and reports its progress."""

    def __init__(
        self,
        settings: Settings,
        target: Target,
        paths: Paths,
        runner: Runner,
        emit: Listener,
        worker_job: str,
    ) -> None:
        self._serve, self._node = check_serve(settings, target)
        self._id = target.id
        self._load_seconds = settings.retry.first_token_ms / 1000
        self._paths = paths
        self._runner = runner
        self._emit = emit
        self._file = LaunchFile(paths, target.id)
        self._started = time.monotonic()
        self._contact_at: float | None = None
        self._has_waited = False
        self._worker_job = worker_job
        self._holding_since: float | None = None
        self._job: LaunchedJob | None = None
        """The job that is being waited for."""

    async def wait(
        self, stack: AsyncExitStack, lost: LaunchedJob | None, *, was_reached: bool
    ) -> tuple[LaunchedJob, Tunnel]:
        """Return the job once it answers, and a tunnel that closes with `stack`.

        `lost` is the job that a request was using when its tunnel closed. If the cluster
        `was_reached` before, a failure to reach it now is waited out.
        """
        self._job = lost
        self._contact_at = self._started if was_reached else None
        pause = 0.5
        try:
            while not (tunnel := await self._try_once(stack)):
                await asyncio.sleep(pause)
                pause = min(pause * 1.3, _LONGEST_POLL_SECONDS)
        except asyncio.CancelledError:
            if self._job:
                self._emit(
                    Notice("warning", f"{self._job.title} is left to run. {self._how_to_end}")
                )
            raise
        assert self._job
        if self._has_waited:
            self._emit(Notice("info", f"`{self._id}` is ready, as {self._job}."))
        return self._job, tunnel

    @property
    def _how_to_end(self) -> str:
        return (
            f"It ends after {self._serve.idle_minutes:g} idle minutes, or with "
            f"`quire targets stop {self._id}`."
        )

    async def _try_once(self, stack: AsyncExitStack) -> Tunnel | None:
        """Take the next step, and return the tunnel if the server is ready."""
        launch = self._file.load()
        if not launch:
            if self._job:
                raise ModelError(f"`{self._id}` was stopped. The next request starts it again.")
            await self._submit(None, 0)
            return None
        job = LaunchedJob(launch, self._paths, self._runner)
        if launch.submitter and is_alive(launch.submitter, self._file.path):
            self._show("is being submitted by another session")
            return None
        try:
            state = await job.state()
            self._contact_at = self._contact_at or time.monotonic()
            if state and state.phase != "ended":
                return await self._follow(job, state, stack)
            was_ready, log = await job.read_ending()
        except NodeError as error:
            self._bear_outage(error)
            return None
        if self._file.load() == launch:  # or else another Quire has removed its folder
            await self._replace(job, state, was_ready, log)
        return None

    async def _follow(
        self, job: LaunchedJob, state: JobState, stack: AsyncExitStack
    ) -> Tunnel | None:
        if not job.launch.runs(self._serve.command, self._node):
            raise UsageError(
                f"`{self._id}` is still served by {job}, with another command or other resources. "
                f"End that with `quire targets stop {self._id}`, or wait until it is idle."
            )
        self._job = job
        if state.phase == "queued":
            self._contact_at = time.monotonic()
            self._show(f"is queued as {job}" + (f" ({state.reason})" if state.reason else ""))
            self._limit_holding(job, state)
            return None
        tunnel = Tunnel(job.launch.key, self._serve.idle_minutes * 60)
        async with AsyncExitStack() as opened:
            await opened.enter_async_context(aclosing(tunnel))
            await tunnel.open(job.transport.login, f"{job.folder}/address")
            if await self._wait_until_loaded(tunnel):
                stack.push_async_exit(opened.pop_all())
                return tunnel
        return None

    def _limit_holding(self, job: LaunchedJob, state: JobState) -> None:
        """End the wait of a worker whose own job may be what keeps the model in the queue."""
        own = job.listing.get(self._worker_job)
        if not (own and own.phase == "running"):
            return
        self._holding_since = self._holding_since or time.monotonic()
        limit = min(_HOLDING_SECONDS, self._load_seconds)
        if time.monotonic() - self._holding_since > limit:
            reason = f" ({state.reason})" if state.reason else ""
            raise ModelError(
                f"`{self._id}` has been queued as {job}{reason} for {format_duration(limit)} while "
                f"this worker's job {own.id} holds nodes, so each may be waiting for the other. "
                "Run the worker on your machine and its checks on the node, or have the two ask "
                f"for less. {job.title} stays queued: `quire targets stop {self._id}` ends it."
            )

    async def _wait_until_loaded(self, tunnel: Tunnel) -> bool:
        """Tell whether the server became ready before the tunnel closed."""
        deadline = time.monotonic() + self._load_seconds
        with tunnel.in_use():
            while not (tunnel.is_ready or tunnel.is_closed):
                if time.monotonic() > deadline:
                    raise ModelError(
                        f"`{self._id}` did not answer within {self._load_seconds:g} s, as "
                        f"{self._job}. Its command must listen on 127.0.0.1 at $PORT. If it is "
                        f"only slow, raise retry.firstTokenMs. {self._how_to_end}"
                    )
                self._show(f"is loading: {one_line(tunnel.last_line, 100)}".rstrip(": "))
                await tunnel.closes_within(0.25)
        self._contact_at = time.monotonic()
        return not tunnel.is_closed

    def _bear_outage(self, error: NodeError) -> None:
        """Wait on, unless the cluster was never reached or has been out of reach for long."""
        if self._contact_at is None:
            raise ModelError(f"`{self._id}` cannot be reached. {error}")
        if time.monotonic() - self._contact_at > _OUTAGE_SECONDS:
            raise ModelError(
                f"`{self._id}` could not be reached for {_OUTAGE_SECONDS // 60} minutes: "
                f"{str(error).rstrip('.')}. Its job may still run. {self._how_to_end}"
            )
        is_starting = NOT_LISTENING in str(error)
        self._show("is waiting for its job" if is_starting else f"is out of reach: {error}")

    async def _replace(
        self, ended: LaunchedJob, state: JobState | None, was_ready: bool, log: str
    ) -> None:
        """Submit a job in place of one that has ended, unless its command has failed."""
        launch = ended.launch
        how = f" ({state.state})" if state else ""
        is_followed = self._job is not None and self._job.launch.name == launch.name
        failure = f"{ended.title} ended{how} before `{self._id}` answered."
        if is_followed and not was_ready:
            raise ModelError(f"{failure} {log}")
        is_same = launch.runs(self._serve.command, self._node)
        failures = launch.failures + bool(launch.job) if is_same and not was_ready else 0
        if failures >= MAX_FAILURES:
            raise ModelError(
                f"{failure} That makes {failures} in a row, so no other is submitted until its "
                f"settings change or you run `quire targets stop {self._id}`. {log}"
            )
        if is_followed:
            self._emit(Notice("warning", f"{ended.title} has ended{how}, so another is started."))
        await self._submit(ended, failures)

    async def _submit(self, ended: LaunchedJob | None, failures: int) -> None:
        """Submit a job, unless another Quire is quicker."""
        launch = ServerLaunch(
            VERSION,
            self._id,
            NAME_PREFIX + new_id(),
            self._node,
            self._serve.command,
            f"sk-{secrets.token_hex(24)}",  # every redactor knows a key of this shape
            submitter=this_process(),
            failures=failures,
        )
        if not self._file.swap(ended.launch if ended else None, launch):
            return
        self._job = job = LaunchedJob(launch, self._paths, self._runner)
        try:
            if ended:
                await ended.remove_folder()
            launch = replace(launch, job=await job.submit(self._serve.idle_minutes * 60))
        except NodeError as error:
            raise ModelError(f"`{self._id}` could not be started. {error}") from None
        finally:
            job.launch = replace(launch, submitter=None)
            is_wanted = self._file.swap(launch, job.launch)
        if not is_wanted:  # it was stopped meanwhile
            await job.transport.cancel_job(launch.name)
            return
        self._contact_at = time.monotonic()
        request = job.transport.job_request()
        cost = f"; at most {request.core_hours:.3g} core-hours" if request.core_hours else ""
        started = f"Submitted {job} to serve `{self._id}` ({request.resources}{cost})."
        self._emit(Notice("info", f"{started} {self._how_to_end}"))

    def _show(self, doing: str) -> None:
        self._has_waited = True
        self._emit(Progress(f"`{self._id}` {doing}", int(time.monotonic() - self._started), 0))
