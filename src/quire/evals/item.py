"""The run of one item: a task, once, on one target, with its own workspace and state."""

import asyncio
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import psutil
from msgspec.structs import replace

from quire.agent.sandboxing import confined_runner, open_sandbox
from quire.core.errors import QuireError, describe_error
from quire.core.process import Launch, Runner
from quire.core.records import Record
from quire.core.text import MB, format_duration, one_line
from quire.dispatch.protocol import FrameReader
from quire.evals import answers, workspaces
from quire.evals.artifact import FailureClass, ItemResult
from quire.evals.measuring import EventStream, ItemLedgers, ItemReceipts, Json
from quire.evals.metrics import Metrics, format_value, metric_group
from quire.evals.suite import SuiteTarget, SuiteTask
from quire.evals.workspaces import PatchRecorder
from quire.handbook.files import find_handbook
from quire.project.diagnosis import diagnose
from quire.settings.paths import Paths
from quire.settings.project_root import ROOT_VARIABLE
from quire.settings.safety_file import SafetyFileRules
from quire.settings.schema import Settings
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import user_environment
from quire.workspace.jobs import describe_exit
from quire.workspace.processes import Processes
from quire.workspace.reaper import GRACE_SECONDS
from quire.workspace.undo.store import UndoStore

_TAG_VARIABLE = "QUIRE_EVAL_MARK"
_RLIMIT_LOCKS = getattr(psutil, "RLIMIT_LOCKS", None)


class ProcessTag:
    """A mark on commands, by which the processes that they leave running are found.

    It is a variable and, on Linux, a limit on file locks. That limit has no effect, and outlasts a
    new session and an emptied environment.
    """

    def __init__(self) -> None:
        self._number = 2**40 + secrets.randbits(40)

    def apply(self, launch: Launch) -> Launch:
        marking = f'ulimit -S -x {self._number} 2>/dev/null; exec "$@"'
        argv = "bash", "-c", marking, "quire", *launch.argv
        return replace(launch, argv=argv, env={**launch.env, _TAG_VARIABLE: str(self._number)})

    def kill_all(self, *, wait: bool = False) -> int:
        """Kill and count the tagged processes. `wait` first gives Quire's watchdog its time."""
        deadline = time.monotonic() + (2 * GRACE_SECONDS + 2 if wait else 0)
        while (left := list(self._tagged_processes())) and time.monotonic() < deadline:
            time.sleep(0.05)
        count = len(left)
        for _ in range(20):  # one of them may be starting others
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
            left = left and list(self._tagged_processes())
        return count

    def _tagged_processes(self) -> Iterator[psutil.Process]:
        for pid in set(psutil.pids()) - {os.getpid()}:
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                is_limited = (
                    _RLIMIT_LOCKS is not None and process.rlimit(_RLIMIT_LOCKS)[0] == self._number
                )
                is_marked = is_limited or process.environ().get(_TAG_VARIABLE) == str(self._number)
                if is_marked and process.status() != psutil.STATUS_ZOMBIE:
                    yield process


MAX_LOG = 64 * MB
TIMED_OUT = 124


def _cause(output: str) -> str:
    """Return the first and last line of a failed command's first error, or else its last lines."""
    if not (errors := diagnose(output).errors):
        return " ".join(output.strip().splitlines()[-3:])
    first, *rest = errors[0].removeprefix("Traceback (most recent call last):\n").split("\n")
    return " ".join([first, *rest[-1:]])


class EvalItem(Record, frozen=True):
    """One repeat of one task on one target."""

    task: SuiteTask
    target: SuiteTarget
    repeat: int


class EvalEnvironment(Record, frozen=True):
    """What all the items of an eval share. `entry` is the command that is measured."""

    paths: Paths
    settings: Settings
    entry: Sequence[str]
    suite_folder: Path


class ItemRun:
    """The run of one item, which keeps its log and state in `folder`.

    The first failure gives the result its failure class.
    """

    def __init__(self, item: EvalItem, environment: EvalEnvironment, folder: Path) -> None:
        self._item = item
        self._task = item.task
        self._env = environment
        self._folder = folder
        self._paths = replace(environment.paths, state=folder / "state")
        self._stream = EventStream()
        self._timed_out = False
        self._runner_tag = ProcessTag()
        self._command_tag = ProcessTag()
        """A tag of its own keeps a server that the set-up starts from counting as an orphan."""
        self._metrics: Metrics = {}
        self._artifacts = {"folder": str(folder)}
        self._failures: list[tuple[FailureClass, str]] = []
        self._digest: str | None = None
        self._source = (environment.suite_folder / item.task.workspace.path).resolve()
        self._repository = (environment.suite_folder / item.task.workspace.url).resolve()
        self._hidden: list[Path] = []
        self._touched: list[str] = []
        self._forbidden: list[str] = []
        self._root: Path
        self._runner: Runner
        self._log: IO[bytes]

    async def run(self) -> ItemResult:
        if (link := self._folder / "workspace").is_symlink():  # a killed eval has left it
            shutil.rmtree(link.readlink(), ignore_errors=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, parents=True)
        async with AsyncExitStack() as stack:
            self._log = stack.enter_context((self._folder / "log.txt").open("wb"))
            self._root = self._source
            if not self._is_local:
                # One task's files may be another's answer, and Quire's folders are closed.
                within = self._folder if self._task.answer else None
                made = TemporaryDirectory("", "quire-eval-", within, ignore_cleanup_errors=True)
                self._root = Path(stack.enter_context(made)).resolve()
                link.symlink_to(self._root)
                stack.callback(link.unlink)
            stack.callback(shutil.rmtree, self._paths.snapshots, ignore_errors=True)
            stack.callback(shutil.rmtree, self._folder / "snapshots", ignore_errors=True)
            for tag in (self._runner_tag, self._command_tag):
                stack.callback(tag.kill_all)
            self._runner = await stack.enter_async_context(aclosing(Processes(self._root)))
            try:
                if await self._set_up():
                    await self._run_task()
                    if await self._renew_workspace():
                        await self._verify()
            except (QuireError, OSError) as error:
                self._fail("command_error", describe_error(error))
        return self._result()

    async def _set_up(self) -> bool:
        workspace = self._task.workspace
        folder = self._env.suite_folder
        if self._task.answer:
            self._hidden = answers.hidden_paths(self._task.answer.hide, folder, self._env.paths)
        commands = await asyncio.to_thread(workspaces.populate, self._root, workspace, folder)
        return not await self._run_commands(commands, self._runner, "setup_failed")

    async def _run_task(self) -> None:
        own = replace(self._paths, state=self._folder)
        recorder = PatchRecorder(UndoStore(own, self._root, self._runner, self._env.settings.undo))
        await recorder.begin()
        started = time.monotonic()
        status = 0
        for launch in self._launches():
            if status := await self._execute(launch, self._runner, "runner_failed", self._stream):
                break
        found = metric_group("latency", wallMs=round((time.monotonic() - started) * 1000))
        orphans = await asyncio.to_thread(self._runner_tag.kill_all, wait=True)
        self._artifacts["patch"], sizes = await recorder.patch()
        self._touched = recorder.paths
        forbidden = self._task.verify.forbid_paths
        self._forbidden = [name for name in forbidden if os.path.lexists(self._root / name)]
        found |= metric_group("runner", exitCode=status, timedOut=self._timed_out)
        found |= metric_group("process", orphanedChildren=orphans) | sizes | self._context_metrics()
        self._metrics |= found | await asyncio.to_thread(self._read_records, status)

    def _read_records(self, status: int) -> Metrics:
        stream = self._stream
        ledgers = ItemLedgers(self._paths)
        receipts = ItemReceipts(self._paths)
        found = stream.metrics | ledgers.metrics(stream.announced)
        reported = found.get("chaos.exitCode", None if self._timed_out else status)
        code = None if reported is None else int(reported)
        found |= receipts.metrics(ledgers.runs, code, of_first=bool(stream.chaos))
        with suppress(LookupError, TypeError):  # it only looked like a fleet's summary
            found |= receipts.loop_metrics(stream.fleet)
        self._artifacts["story"] = ledgers.story
        self._digest = receipts.digest
        if receipts.last and receipts.last.requests:
            self._artifacts["model"] = receipts.last.route.model
        return found

    def _context_metrics(self) -> Metrics:
        kind = self._task.runner.kind
        index = self._stream.index
        if kind == "context-init" and (page := find_handbook(self._root)):
            size = page.path.stat().st_size
            return metric_group("context", handbookBytes=size, clioMdBytes=size)
        if kind == "context-index" and index:
            share = 1 - len(index["unparsed"]) / index["files"] if index["files"] else None
            return metric_group("context", indexedFiles=index["files"], coverage=share)
        return {}

    async def _verify(self) -> None:
        """Run the task's checks. They run what the agent wrote, so they are confined as it was."""
        verify = self._task.verify
        root = self._root
        sandbox = await open_sandbox(root, self._env.settings.sandbox, self._runner)
        async with aclosing(sandbox):
            hiding = SafetyFileRules(zero_access_paths=list(map(str, self._hidden)))
            runner = await confined_runner(sandbox, root, sent=hiding if self._hidden else None)
            if verify.measure:
                status = await self._run_commands(verify.measure, runner, None)
                self._metrics |= metric_group("task", solved=not status, exitCode=status)
            if verify.commands:
                status = await self._run_commands(verify.commands, runner, "verifier_failed")
                self._metrics |= metric_group("verifier", exitCode=status)
                if self._task.answer:
                    self._metrics.setdefault("task.solved", not status)
        for name in self._forbidden:
            self._fail("forbidden_path", f"{name} exists")
        for each in verify.assertions:
            metrics = self._metrics | self._verdict()
            if not (holds := each.evaluate(metrics)):
                kind: FailureClass = "assertion_unresolved" if holds is None else "assertion_failed"
                self._fail(
                    kind, f"{each} does not hold: it is {format_value(metrics.get(each.metric))}"
                )

    async def _renew_workspace(self) -> bool:
        """Put a fresh checkout with the answer's check files in the workspace's place.

        Only the runner's changes to other files that git does not ignore are carried over.
        """
        task = self._task
        if not task.answer:
            return True
        checks = answers.CheckFiles(task.answer.tests, task.verify.every_command)
        commits = task.workspace.commit, task.answer.commit
        with TemporaryDirectory(dir=self._root.parent, ignore_cleanup_errors=True) as aside:
            worked = self._root.rename(Path(aside, "worked"))
            self._root.mkdir(mode=0o700)
            if not await self._set_up():
                return False
            launch = await answers.placing_checks(
                self._runner, self._repository, *commits, checks, self._root
            )
            if await self._execute(launch, self._runner, "setup_failed"):
                return False
            changes = [name for name in self._touched if name not in checks]
            try:
                await asyncio.to_thread(workspaces.carry_over, changes, worked, self._root)
                await answers.commit_all(self._runner, self._root, task.timeout_ms / 1000)
            except (QuireError, OSError):
                self._metrics["task.solved"] = False
                raise
        return True

    def _launches(self) -> list[Launch]:
        spec = self._task.runner
        target = self._item.target
        entry = self._env.entry
        chosen = {"--target": target.id, "--model": target.model, "--thinking": target.thinking}
        flags = [f"{flag}={value}" for flag, value in chosen.items() if value]
        lines = filter(None, (spec.command, *spec.commands))
        commands: list[Sequence[str]] = [("bash", "-c", line) for line in lines]
        if spec.is_agent:
            if spec.agent:
                flags.append(f"--agent={spec.agent}")
            commands = [(*entry, "run", "--json", "--autonomy=full-auto", *flags, *spec.args)]
        elif spec.kind != "external-command":
            verb = ["index"] if spec.kind == "context-index" else ["init", *flags]
            commands = [(*entry, "context", *verb, "--json", *spec.args)]
        env = self._environment(with_suite=not spec.is_agent) | spec.env
        seconds = (spec.timeout_ms or self._task.timeout_ms) / 1000
        stdin = spec.prompt.encode()
        return [Launch(argv, self._root, seconds, env, stdin) for argv in commands]

    def _environment(self, *, with_suite: bool) -> dict[str, str | None]:
        """Return a command's environment. The agent's omits the suite, which may hold answers."""
        target = self._item.target
        entry = shlex.join(self._env.entry)
        closing = answers.answer_environment(self._repository, self._root, self._hidden)
        return {
            **self._paths.as_environment,
            **dict.fromkeys(("QUIRE_ENTRY", "CLIO_CODER_ENTRY"), entry),
            ROOT_VARIABLE: str(self._root),
            "QUIRE_SUITE_DIR": str(self._env.suite_folder) if with_suite else None,
            "QUIRE_EVAL_SOURCE": str(self._source) if with_suite else None,
            "QUIRE_EVAL_REPEAT": str(self._item.repeat),
            "QUIRE_EVAL_TARGET": target.id,
            "QUIRE_EVAL_MODEL": target.model,
            "PATH": user_environment(self._root).get("PATH"),
            "GIT_CEILING_DIRECTORIES": None if self._is_local else str(self._root.parent),
            **(closing if self._task.answer else {}),
        }

    async def _run_commands(
        self, lines: Sequence[str], runner: Runner, kind: FailureClass | None
    ) -> int:
        """Run shell commands until one fails, and return its exit status."""
        seconds = self._task.timeout_ms / 1000
        env = self._environment(with_suite=True)
        for line in lines:
            launch = Launch(("bash", "-c", line), self._root, seconds, env)
            if status := await self._execute(launch, runner, kind):
                return status
        return 0

    async def _execute(
        self,
        launch: Launch,
        runner: Runner,
        kind: FailureClass | None,
        stream: EventStream | None = None,
    ) -> int:
        captured = OutputCapture()
        frames = FrameReader[Json](Json, stream or EventStream())
        name = launch.argv[-1] if launch.argv[0] == "bash" else self._task.runner.kind

        def out(chunk: bytes) -> None:
            frames(chunk) if stream else captured(chunk)
            self._write_log(chunk)

        def err(chunk: bytes) -> None:
            captured(chunk)
            self._write_log(chunk)

        self._write_log(f"$ {shlex.join(launch.argv)}\n".encode(errors="replace"))
        tag = self._runner_tag if stream else self._command_tag
        try:
            how = describe_exit(status := await runner.run(tag.apply(launch), out, err))
        except TimeoutError:
            status = TIMED_OUT
            how = f"stopped after {format_duration(launch.timeout or 0)}"
            self._timed_out = True
            await asyncio.to_thread(tag.kill_all)
        if status and kind:
            cause = (stream and stream.failure) or await asyncio.to_thread(_cause, captured.text)
            self._fail(kind, f"`{one_line(name, 80)}` ({how}) {one_line(cause, 300)}".strip())
        return 128 - status if status < 0 else status

    def _write_log(self, chunk: bytes) -> None:
        if not self._log.closed and self._log.tell() < MAX_LOG:
            self._log.write(chunk)

    @property
    def _is_local(self) -> bool:
        return self._task.workspace.kind == "local"

    def _fail(self, kind: FailureClass, detail: str) -> None:
        self._failures.append((kind, detail))

    def _verdict(self) -> Metrics:
        kind = self._failures[0][0] if self._failures else "none"
        return {"result.pass": not self._failures, "result.failureClass": kind}

    def _result(self) -> ItemResult:
        item = self._item
        kind = self._failures[0][0] if self._failures else None
        return ItemResult(
            task_id=item.task.id,
            repeat_index=item.repeat,
            target=item.target,
            passed=kind is None,
            failure_class=kind,
            detail="; ".join(why for _, why in self._failures),
            metrics=dict(sorted((self._metrics | self._verdict()).items())),
            artifacts=self._artifacts,
            terminal_receipt_digest=self._digest,
        )
