"""One task, once, on one target, in a workspace and a state folder of its own."""

import asyncio
import os
import shlex
import shutil
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from msgspec.structs import replace

from quire.agent.sandboxing import confined_runner, open_sandbox
from quire.core.errors import QuireError, explain
from quire.core.process import Launch, Runner
from quire.core.records import Record
from quire.core.text import MB, duration, one_line
from quire.dispatch.protocol import FrameReader
from quire.evals import workspaces
from quire.evals.artifact import FailureClass, ItemResult
from quire.evals.ledgers import ItemLedgers
from quire.evals.leftovers import ProcessTag
from quire.evals.metrics import Metrics, under, worded
from quire.evals.patches import PatchRecorder
from quire.evals.proofs import ItemReceipts
from quire.evals.stream import EventStream, Json
from quire.evals.suite import SuiteTarget, SuiteTask
from quire.handbook.files import handbook_in
from quire.settings.paths import Paths
from quire.settings.schema import Settings
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import user_environment
from quire.workspace.jobs import ending
from quire.workspace.processes import Processes
from quire.workspace.snapshots.store import SnapshotStore

MAX_LOG = 64 * MB
TIMED_OUT = 124


class EvalItem(Record, frozen=True):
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
    """Its log and its state are kept in the `folder`. The first failure gives the class."""

    def __init__(self, item: EvalItem, lab: EvalEnvironment, folder: Path) -> None:
        self._item, self._task, self._lab, self._folder = item, item.task, lab, folder
        self._paths = replace(lab.paths, state=folder / "state")
        self._stream, self._timed_out = EventStream(), False
        self._runners, self._others = ProcessTag(), ProcessTag()
        """A server that the set-up has started is no orphan of the runner's."""
        self._metrics: Metrics = {}
        self._artifacts = {"folder": str(folder)}
        self._failures: list[tuple[FailureClass, str]] = []
        self._digest: str | None = None
        self._source = (lab.suite_folder / item.task.workspace.path).resolve()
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
                made = TemporaryDirectory(prefix="quire-eval-", ignore_cleanup_errors=True)
                self._root = Path(stack.enter_context(made)).resolve()
                link.symlink_to(self._root)
                stack.callback(link.unlink)
            stack.callback(shutil.rmtree, self._paths.state / "snapshots", ignore_errors=True)
            stack.callback(shutil.rmtree, self._folder / "snapshots", ignore_errors=True)
            for mark in (self._runners, self._others):
                stack.callback(mark.sweep)
            self._runner = await stack.enter_async_context(aclosing(Processes(self._root)))
            try:
                if await self._set_up():
                    await self._work()
                    await self._verify()
            except (QuireError, OSError) as error:
                why = explain(error)
                self._fail("command_error", why)
        return self._result()

    async def _set_up(self) -> bool:
        place, folder = self._task.workspace, self._lab.suite_folder
        commands = await asyncio.to_thread(workspaces.fill, self._root, place, folder)
        return not await self._commands(commands, self._runner, "setup_failed")

    async def _work(self) -> None:
        own = replace(self._paths, state=self._folder)
        patcher = PatchRecorder(
            SnapshotStore(own, self._root, self._runner, self._lab.settings.undo)
        )
        await patcher.begin()
        started, status = time.monotonic(), 0
        for launch in self._launches():
            if status := await self._execute(launch, self._runner, "runner_failed", self._stream):
                break
        found = under("latency", wallMs=round((time.monotonic() - started) * 1000))
        orphans = await asyncio.to_thread(self._runners.sweep, patient=True)
        self._artifacts["patch"], sizes = await patcher.patch()
        found |= under("runner", exitCode=status, timedOut=self._timed_out)
        found |= under("process", orphanedChildren=orphans) | sizes | self._context()
        self._metrics |= found | await asyncio.to_thread(self._read_records, status)

    def _read_records(self, status: int) -> Metrics:
        stream, ledgers, proofs = self._stream, ItemLedgers(self._paths), ItemReceipts(self._paths)
        found = stream.metrics | ledgers.metrics(stream.announced)
        told = found.get("chaos.exitCode", None if self._timed_out else status)
        code = None if told is None else int(told)
        found |= proofs.metrics(ledgers.runs, code, of_first=bool(stream.chaos))
        with suppress(LookupError, TypeError):  # it only looked like a fleet's summary
            found |= proofs.loops(stream.fleet)
        self._artifacts["story"], self._digest = ledgers.story, proofs.digest
        if proofs.last and proofs.last.requests:
            self._artifacts["model"] = proofs.last.route.model
        return found

    def _context(self) -> Metrics:
        kind, index = self._task.runner.kind, self._stream.index
        if kind == "context-init" and (page := handbook_in(self._root)):
            size = page.path.stat().st_size
            return under("context", handbookBytes=size, clioMdBytes=size)
        if kind == "context-index" and index:
            share = 1 - len(index["unparsed"]) / index["files"] if index["files"] else None
            return under("context", indexedFiles=index["files"], coverage=share)
        return {}

    async def _verify(self) -> None:
        """The checks run what the agent wrote, so they are confined as it was."""
        verify, root = self._task.verify, self._root
        present = [name for name in verify.forbid_paths if os.path.lexists(root / name)]
        sandbox = await open_sandbox(root, self._lab.settings.sandbox, self._runner)
        runner = await confined_runner(sandbox, root)
        if verify.measure:
            status = await self._commands(verify.measure, runner, None)
            self._metrics |= under("task", solved=not status, exitCode=status)
        if verify.commands:
            status = await self._commands(verify.commands, runner, "verifier_failed")
            self._metrics |= under("verifier", exitCode=status)
        for name in present:
            self._fail("forbidden_path", f"{name} exists")
        for each in verify.assertions:
            metrics = self._metrics | self._verdict()
            if not (holds := each.holds(metrics)):
                kind: FailureClass = "assertion_unresolved" if holds is None else "assertion_failed"
                self._fail(kind, f"{each} does not hold: it is {worded(metrics.get(each.metric))}")

    def _launches(self) -> list[Launch]:
        asked, target, entry = self._task.runner, self._item.target, self._lab.entry
        chosen = {"--target": target.id, "--model": target.model, "--thinking": target.thinking}
        flags = [f"{flag}={value}" for flag, value in chosen.items() if value]
        lines = filter(None, (asked.command, *asked.commands))
        commands: list[Sequence[str]] = [("bash", "-c", line) for line in lines]
        if asked.is_agent:
            if asked.agent:
                flags.append(f"--agent={asked.agent}")
            commands = [(*entry, "run", "--json", "--autonomy=full-auto", *flags, *asked.args)]
        elif asked.kind != "external-command":
            verb = ["index"] if asked.kind == "context-index" else ["init", *flags]
            commands = [(*entry, "context", *verb, "--json", *asked.args)]
        env = self._environment(with_suite=not asked.is_agent) | asked.env
        seconds, stdin = (asked.timeout_ms or self._task.timeout_ms) / 1000, asked.prompt.encode()
        return [Launch(argv, self._root, seconds, env, stdin) for argv in commands]

    def _environment(self, *, with_suite: bool) -> dict[str, str | None]:
        """The agent is not told where the suite is, since the answers may be there."""
        target, entry = self._item.target, shlex.join(self._lab.entry)
        return {
            **self._paths.as_environment,
            **dict.fromkeys(("QUIRE_ENTRY", "CLIO_CODER_ENTRY"), entry),
            "QUIRE_SUITE_DIR": str(self._lab.suite_folder) if with_suite else None,
            "QUIRE_EVAL_SOURCE": str(self._source) if with_suite else None,
            "QUIRE_EVAL_REPEAT": str(self._item.repeat),
            "QUIRE_EVAL_TARGET": target.id,
            "QUIRE_EVAL_MODEL": target.model,
            "PATH": user_environment(self._root).get("PATH"),
            "GIT_CEILING_DIRECTORIES": None if self._is_local else str(self._root.parent),
        }

    async def _commands(
        self, lines: Sequence[str], runner: Runner, kind: FailureClass | None
    ) -> int:
        """Run them until one fails, and return its status."""
        seconds, env = self._task.timeout_ms / 1000, self._environment(with_suite=True)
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
        said, lane = OutputCapture(), FrameReader[Json](Json, stream or EventStream())
        name = launch.argv[-1] if launch.argv[0] == "bash" else self._task.runner.kind

        def out(chunk: bytes) -> None:
            lane(chunk) if stream else said(chunk)
            self._note(chunk)

        def err(chunk: bytes) -> None:
            said(chunk)
            self._note(chunk)

        self._note(f"$ {shlex.join(launch.argv)}\n".encode(errors="replace"))
        mark = self._runners if stream else self._others
        try:
            how = ending(status := await runner.run(mark.on(launch), out, err))
        except TimeoutError:
            status, how = TIMED_OUT, f"stopped after {duration(launch.timeout or 0)}"
            self._timed_out = True
            await asyncio.to_thread(mark.sweep)
        if status and kind:
            tail = " ".join(said.text.strip().splitlines()[-3:])
            last_words = one_line((stream and stream.failure) or tail, 300)
            self._fail(kind, f"`{one_line(name, 80)}` ({how}) {last_words}".strip())
        return 128 - status if status < 0 else status

    def _note(self, chunk: bytes) -> None:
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
        item, kind = self._item, self._failures[0][0] if self._failures else None
        detail = "; ".join(why for _, why in self._failures)
        metrics = dict(sorted((self._metrics | self._verdict()).items()))
        return ItemResult(
            *(item.task.id, item.repeat, item.target, kind is None, kind, detail),
            *(metrics, self._artifacts, self._digest),
        )
