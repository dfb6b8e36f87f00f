"""The steps of an install on a node. `manage.sh` describes the folder that they fill."""

import asyncio
import hashlib
import re
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from shlex import join, quote
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from quire.admin.node_install.dependencies import dependencies_id, gather_dependencies, to_download
from quire.admin.node_install.payload import Payload, make_payload
from quire.admin.node_install.pythons import NodePython, choose_python, read_survey
from quire.core.errors import QuireError, UsageError
from quire.core.process import Runner
from quire.core.records import new_id, to_json
from quire.core.text import format_count, format_size, one_line
from quire.dispatch import protocol
from quire.dispatch.build import build_id
from quire.dispatch.node_check import GIVE_WORKDIR, PREFLIGHT_SECONDS, NodeCheck, make_workdir
from quire.dispatch.nodes import Preflight, store_preflight
from quire.dispatch.site_limits import room_for_job
from quire.dispatch.transports import (
    NodeError,
    NodeUnreachableError,
    Transport,
    WorkerExit,
    open_transport,
)
from quire.dispatch.workdir import SHARE_WORKDIR, install_folder, refuse
from quire.settings.paths import Paths
from quire.settings.schema import Node, Settings
from quire.workspace.capture import OutputCapture

_SCRIPT_SECONDS = 600
_UPLOAD_SECONDS = 7_200
_IS_FULL = re.compile(r"(?i)quota exceeded|no space left|wrote only \d+")
_IMPORTS = "import numpy, nacl.signing, tree_sitter, quire.worker.main, quire.worker.probe"
_OWN_PYTHONS = f"{sys.base_prefix}/bin"
"""The node may see this very Python, or have one at the same path."""
_SANDBOX_NOTES = {
    None: "Commands there get no sandbox, or are refused if `sandbox.backend` requires one.",
    "landlock": "Commands there get Landlock, which confines less than bubblewrap does.",
}


class NodeInstaller:
    """Installs this Quire on one node.

    An install is made in a folder of its own, and nothing links to it until its worker has started.
    """

    def __init__(
        self,
        paths: Paths,
        root: Path,
        settings: Settings,
        node: Node,
        runner: Runner,
        queue_seconds: float,
        say: Callable[[str], object],
    ) -> None:
        if node.entry:
            raise UsageError(
                f"The node `{node.id}` starts its worker with `entry`, and would not use an "
                "install. Remove that setting first."
            )
        self._paths = paths
        self._root = root
        self._settings = settings
        self._node = node
        self._runner = runner
        self._queue_seconds = queue_seconds
        self._say = say
        self._transport = open_transport(node, root, runner)
        self._folder = ""
        self._own_jobs: set[str] = set()
        self._payload: Payload | None = None

    async def run(self) -> None:
        try:
            await self._open_folder()
            whole = (await self._manage("list_whole", dependencies_id())).split()
            for name in whole:
                if name.startswith(build_id()) and not await self._activate_if_it_starts(name):
                    break
            else:
                await self._install(whole)
        except NodeError as error:
            raise QuireError(self._explain(error)) from None
        await self._prune()

    async def _open_folder(self) -> None:
        if self._node.workdir:
            await make_workdir(self._transport, self._root)
        elif not await self._shares_files():
            raise QuireError(f"{self._node.id} does not share {self._root}. {GIVE_WORKDIR}.")
        folder = install_folder(self._node, self._paths)
        made = await self._transport.output_of(
            f"umask 077 && mkdir -p {folder}/bin {folder}/installs && cd {folder} && pwd"
        )
        self._folder = made.decode().removesuffix("\n")

    async def _shares_files(self) -> bool:
        self._paths.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self._paths.data) as marker:
            return bool(await self._transport.output_of(f"ls -d {quote(marker)} || true"))

    async def _install(self, whole: list[str]) -> None:
        """Make a new install, with the dependencies of any of `whole` that has the same Python."""
        python, was_in_job = await self._survey()
        self._say(f"{self._node.id} has {python}, at {python.path}.")
        python_id = hashlib.sha256(to_json(python)).hexdigest()[:6]
        kind = f"-{dependencies_id()}-{python.machine}-{python_id}-"
        name = build_id() + kind + new_id(4)
        # An install of this very build has just failed its check.
        donor = next((n for n in whole if kind in n and not n.startswith(build_id())), None)
        path = f"{self._folder}/installs/{name}"
        with TemporaryDirectory() as wheels:
            packages = (
                ()
                if donor
                else await gather_dependencies(python, Path(wheels), self._runner, self._say)
            )
            self._payload = payload = make_payload(python, path, packages)
        self._say(f"Sending {payload.files:,} files in {format_size(len(payload.data))}.")
        folder = quote(path)
        try:
            unpack = f"mkdir {folder} {folder}/used && tar -xzmof - -C {folder}"
            await self._transport.output_of(
                f"{unpack} || {{ rm -rf {folder}; exit 1; }}", payload.data, _UPLOAD_SECONDS
            )
            if donor:
                await self._manage("share_libraries", donor, name)
            await self._compile(python, path, was_in_job)
            if fault := await self._activate_if_it_starts(name):
                raise NodeError(f"The new worker does not start on {self._node.id}: {fault}")
        except (QuireError, asyncio.CancelledError):
            with suppress(NodeError):  # then a later install removes it
                discard = f"[ -f {folder}/files ] || rm -rf {folder}"
                await self._transport.output_of(discard, seconds=PREFLIGHT_SECONDS)
            raise

    async def _survey(self) -> tuple[NodePython, bool]:
        """Choose among the Pythons of the place where work runs, and tell if that was a job."""
        node = self._node
        remedy = SHARE_WORKDIR if node.workdir else GIVE_WORKDIR
        unshared = refuse(f"its compute nodes do not see {self._folder}. {remedy}")
        lines = f"[ -d {quote(self._folder)}/installs ] || {unshared}", f"own={quote(_OWN_PYTHONS)}"
        script = "\n".join([*lines, _script("survey.sh")])
        output = await self._in_job(script) if self._transport.scheduler else None
        was_in_job = output is not None
        if output is None:
            if self._transport.scheduler:
                self._say(
                    f"No job started in {self._queue_seconds:g} s, so the login host stands in for "
                    "the compute nodes. If they differ from it, repeat this with a longer --wait."
                )
            output = await self._at_login(script)
        return choose_python(node, read_survey(output), lambda p: len(to_download(p))), was_in_job

    async def _compile(self, python: NodePython, path: str, was_in_job: bool) -> None:
        """Compile and import the install: at the login host if it runs there, or else in a job."""
        program = f"{quote(path)}/bin/python -I"
        lines = [
            "export OPENBLAS_NUM_THREADS=1",  # a login host may limit threads
            f"{program} -m quire.admin.node_install.compiling",
            f"{program} -c {quote(_IMPORTS)}",
        ]
        if python.library_path:
            lines.insert(0, f"export LD_LIBRARY_PATH={quote(python.library_path)}")
        script = " && ".join(lines)
        try:
            await self._at_login(script)
        except NodeError as error:
            is_final = isinstance(error, NodeUnreachableError) or _IS_FULL.search(str(error))
            if is_final or not was_in_job:
                raise
            if await self._in_job(script) is None:
                raise NodeError(
                    f"{python.path} does not run on the login host, and no job started in "
                    f"{self._queue_seconds:g} s. Repeat this with a longer --wait."
                ) from None

    async def _activate_if_it_starts(self, name: str) -> str | None:
        """Probe an install and link to it, or return why its worker does not start."""
        node = self._node
        check = NodeCheck(self._paths, self._root, self._settings, node, self._runner)
        launcher = quote(f"{self._folder}/installs/{name}/bin/quire")
        result = await check.run(f"exec {launcher} worker", PREFLIGHT_SECONDS + self._queue_seconds)
        attestation = check.link and check.link.attestation
        self._own_jobs.add(check.link.transport.job_name if check.link else "")
        if not (attestation or result.passed):
            return result.text
        await self._manage("activate", name, f"quire-{build_id()}-{name.split('-')[2]}")
        store_preflight(self._paths, self._root, node, result)
        how = "is now" if self._payload else "was already"
        self._say(f"Build {build_id()} of Quire {how} at {self._folder}/bin/quire.")
        self._report(result)
        if attestation and (note := _SANDBOX_NOTES.get(attestation.sandbox)):
            self._say(f"{note} Ask the site for bubblewrap and user namespaces.")
        return None

    def _report(self, result: Preflight) -> None:
        self._say(f"{self._node.id}{'' if result.passed else ' gets no work'}: {result.text}")

    async def _prune(self) -> None:
        try:
            states = await self._transport.list_jobs() if self._transport.scheduler else {}
            live = {name for name, job in states.items() if job.phase != "ended"} - self._own_jobs
            fates = await self._manage(
                "prune",
                build_id(),
                jobs="\n".join(live),
                has_scheduler=self._transport.scheduler or "",
            )
        except NodeError as error:
            self._say(f"Old installs were not removed. {error}")
            return
        if removed := fates.count("removed"):
            self._say(f"Removed {format_count(removed, 'old install')}.")
        if kept := fates.count("kept"):
            self._say(f"Kept {format_count(kept, 'old install')} that running work may use.")

    def _explain(self, error: NodeError) -> str:
        said = str(error)
        if _IS_FULL.search(said):
            payload = self._payload
            need = payload and f" for {format_size(payload.size)} in {payload.files:,} files"
            said = (
                f"The disk or your quota on {self._node.id} has no room{need or ''}. Free some, or "
                f"set `workdir` to a file system that has more. {said}"
            )
        elif re.search(r"Illegal instruction|exit 132|baseline optimizations", said):
            said += " The processor is too old for the NumPy here. Install an older NumPy here."
        return f"{said[0].upper()}{said[1:]} Any earlier install still works."

    async def _manage(self, *command: str, **variables: str) -> str:
        """Call a function of `manage.sh`."""
        lines = [f"{name}={quote(value)}" for name, value in variables.items()]
        lines += _script("manage.sh"), f"cd {quote(self._folder)} && {join(command)}"
        given = _whole("\n".join(lines))
        return (await self._transport.output_of("sh -s", given, _SCRIPT_SECONDS)).decode()

    async def _at_login(self, script: str) -> str:
        """Run a script at the login host, after the set-up lines, which may fail there."""
        slurm = self._node.slurm
        setup = (
            "".join(f"eval {quote(line)} >/dev/null 2>&1\n" for line in slurm.setup)
            if slurm
            else ""
        )
        shell = "bash -ls" if slurm else "sh -s"
        output = await self._transport.output_of(shell, _whole(setup + script), _SCRIPT_SECONDS)
        return output.decode(errors="replace")

    async def _in_job(self, script: str) -> str | None:
        """Run a script as a job, and return its output, or None if it stayed in the queue."""
        transport = open_transport(self._node, self._root, self._runner)
        async with room_for_job(transport, transport.job_name):
            return await self._run_job(transport, script)

    async def _run_job(self, transport: Transport, script: str) -> str | None:
        self._own_jobs.add(transport.job_name)
        frames: list[protocol.Control] = []
        out, err = bytearray(), OutputCapture()
        limit = asyncio.timeout(self._queue_seconds)

        async def feed() -> AsyncIterator[bytes]:
            yield _whole(script)
            await asyncio.Event().wait()  # the end of the input would cancel the job

        def on_frame(frame: protocol.Control) -> None:
            frames.append(frame)
            if not limit.expired():
                limit.reschedule(asyncio.get_running_loop().time() + _SCRIPT_SECONDS)

        control = protocol.FrameReader(protocol.Control, on_frame, err, protocol.CONTROL)
        launch = replace(transport.launch("exec sh -s"), feed=feed())
        try:
            async with limit:
                status = await self._runner.run(launch, out.extend, control)
        except TimeoutError:
            await transport.cancel(WorkerExit(None, err.text, None, None))
            return None
        if status == 0:
            return out.decode(errors="replace")
        why = next((each.reason for each in frames if isinstance(each, protocol.CannotStart)), ":")
        if why.endswith(":"):
            said = one_line(transport.script_errors(err.text)[-500:], 500)
            why = f"{why} {said or f'exit {status}'}".lstrip(": ")
        raise NodeError(f"A job on {self._node.id} failed: {why.rstrip('.')}.")


def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def _whole(script: str) -> bytes:
    """Return the input for a shell that runs a script only once all of it has arrived."""
    return f"{{\n{script}\n}} </dev/null; exit\n".encode()
