"""One side of a comparison: building its copy, running it, and keeping what the runs leave."""

import asyncio
import os
import re
import shutil
import signal
import threading
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path
from typing import TypeVar

from quire.core.errors import QuireError
from quire.core.text import format_list, one_line
from quire.project.compare.copies import TreeCopy
from quire.project.compare.outputs import OutputFinding, RunOutputs, differences_between_repeats
from quire.project.compare.plan import STDOUT, ComparisonPlan, ShellStep
from quire.project.compare.shell import CopyShell, Measurement, read_end
from quire.project.diagnosis import diagnose
from quire.workspace.jobs import describe_exit

_T = TypeVar("_T")

_REFUSED_WRITE = re.compile(r"(?i)read-only file system|permission denied|not permitted")
_MAX_UNSHARED = 5
_NOT_FOUND = 127


class ComparisonError(QuireError):
    """A build or a run that failed, or that left nothing to compare."""


async def in_thread(work: Callable[[], _T], stopped: threading.Event | None = None) -> _T:
    """Do work on files in a thread. If cancelled, wait for it, so that they can be removed."""
    task = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if stopped:
            stopped.set()
        await asyncio.gather(task, return_exceptions=True)
        raise


class ComparedSide:
    """The base or the working tree. Of its runs' outputs, the `first` and the `latest` are kept."""

    def __init__(
        self,
        name: str,
        plan: ComparisonPlan,
        copy: TreeCopy,
        shell: CopyShell,
        kept: Path,
        hidden: Callable[[Path], bool],
    ) -> None:
        self.name = name
        self.first: RunOutputs | None = None
        self.latest: RunOutputs | None = None
        self.runs: list[Measurement] = []
        self.unsteady: list[OutputFinding] = []
        """Where a run differed from the first."""
        self.built: list[str] = []
        self.read: set[str] = set()
        """The files of the copy that the first run used."""
        self.widen_view: Callable[[], Awaitable[bool]] | None = None
        """Shows the commands more files, and tells whether there were more to show."""
        self._plan = plan
        self._copy = copy
        self._shell = shell
        self._kept = kept
        self._hidden = hidden

    async def build(self) -> None:
        stopped = threading.Event()
        with self._copy.turn():
            await in_thread(lambda: self._copy.make(stopped), stopped)
            for step in self._plan.builds:
                measured = await self._shell.run(step, keeps_stdout=False)
                if await self._may_pass_with_more_files(measured):
                    measured = await self._shell.run(step, keeps_stdout=False)
                self._require_success("build", step, measured)
            self.built = await in_thread(self._copy.settle)
            for pattern in self._plan.outputs:
                self._copy.remove(pattern.text)

    async def run(self) -> float:
        """Run the command once, from the state that the build left, and return its seconds."""
        with self._copy.turn():
            if self.first:
                measured = await self._shell.run(self._plan.run, keeps_stdout=True)
            else:
                measured = await self._run_first()
            self._require_success("run", self._plan.run, measured)
            outputs, has_compiled = await in_thread(lambda: self._collect(measured))
            if has_compiled and not self.first:  # as `make run` does, and it then prints more
                shutil.rmtree(outputs.folder)
                measured = await self._shell.run(self._plan.run, keeps_stdout=True)
                self._require_success("run", self._plan.run, measured)
                outputs, _ = await in_thread(lambda: self._collect(measured))
        self.runs.append(measured)
        await in_thread(lambda: self._keep(outputs))
        return measured.seconds

    async def remade_without(self, names: Collection[str], seconds: float) -> set[str] | None:
        """Run without some files, and return those that it makes again, or None if it fails.

        Raise `TimeoutError` after `seconds`.
        """
        measured, remade = await self._run_without(names, seconds)
        return remade if measured.status == 0 else None

    async def needs(self, names: Collection[str], seconds: float) -> bool:
        """Tell whether a run without some files fails, complains or makes them again."""
        try:
            measured, remade = await self._run_without(names, seconds)
        except TimeoutError:
            return True
        return bool(measured.status != 0 or remade or measured.log != self.runs[0].log)

    async def _run_without(
        self, names: Collection[str], seconds: float
    ) -> tuple[Measurement, set[str]]:
        copy = self._copy
        with copy.turn(), copy.without(names) as present:
            try:
                async with asyncio.timeout(seconds):
                    measured = await self._shell.run(self._plan.run, keeps_stdout=True)
                remade = set(filter(copy.is_remade, present))
            finally:
                await in_thread(lambda: copy.collect(self._kept, lambda _: False))
        return measured, remade

    def start_again_without(self, names: Collection[str]) -> None:
        """Forget the runs so far, and take files out of the copy."""
        with self._copy.turn():
            self._copy.drop(names)
        shutil.rmtree(self._kept)
        self.first = self.latest = None
        self.runs = []
        self.unsteady = []

    async def _run_first(self) -> Measurement:
        """Run, and note what is read. A linked file that the run tries to write is copied."""
        for _ in range(_MAX_UNSHARED):
            await in_thread(self._copy.forget_reads)
            measured = await self._shell.run(self._plan.run, keeps_stdout=True)
            self.read = await in_thread(self._copy.read_files)
            refused = self._refused_links(measured) if measured.status else []
            if not (refused or await self._may_pass_with_more_files(measured)):
                break
            await in_thread(lambda: self._copy.collect(self._kept, lambda _: False))
            for name in refused:
                self._copy.unshare(name)
            await in_thread(partial(self._copy.renew, refused))
        return measured

    async def _may_pass_with_more_files(self, measured: Measurement) -> bool:
        return bool(measured.status and self.widen_view and await self.widen_view())

    def _refused_links(self, measured: Measurement) -> list[str]:
        said = measured.log + read_end(self._shell.printed)
        lines = "\n".join(filter(_REFUSED_WRITE.search, said.splitlines()))
        return [
            name
            for name, placed in self._copy.placements.items()
            if placed.kind == "link"
            and placed.origin == self._plan.root / name
            and placed.origin.name in lines
            and placed.origin.is_file()
            and not self._hidden(placed.origin)
        ]

    def _collect(self, measured: Measurement) -> tuple[RunOutputs, bool]:
        patterns = self._plan.outputs
        folder = self._kept / str(len(self.runs))
        (folder / "files").mkdir(parents=True)

        def is_output(name: str) -> bool:
            return any(pattern.matches(name) for pattern in patterns)

        names, has_compiled = self._copy.collect(folder / "files", is_output if patterns else None)
        files = {name: folder / "files" / name for name in names}
        printed = self._shell.printed
        if (
            not patterns or STDOUT in (each.text for each in patterns)
        ) and not printed.is_symlink():
            files[STDOUT] = printed.rename(folder / "stdout")
        if missing := [each.text for each in patterns if not any(map(each.matches, files))]:
            raise ComparisonError(
                f"The run of {self.name} did not write {format_list(missing, 5)}.\n"
                "Name what it writes with --output, which takes - for what it prints."
            )
        return RunOutputs(measured, folder, files), has_compiled

    def _keep(self, outputs: RunOutputs) -> None:
        if not self.first:
            self.first = outputs
            return
        if self.latest:
            shutil.rmtree(self.latest.folder)
        self.latest = outputs
        self.unsteady = self.unsteady or differences_between_repeats(
            self._plan, self.first, outputs
        )

    def _built_programs(self) -> list[str]:
        names = (name for name in self.built if "CMakeFiles/" not in name)
        programs = (name for name in names if os.access(self._copy.root / name, os.X_OK))
        folder = self._plan.run.folder
        return sorted(os.path.relpath(self._plan.root / name, folder) for name in programs)

    def _require_success(self, what: str, step: ShellStep, measured: Measurement) -> None:
        if measured.status == 0:
            return
        how = "it ran out of time" if measured.status is None else describe_exit(measured.status)
        log = self._plan.redact(f"{read_end(self._shell.printed)}\n{measured.log}".strip())
        lines = [
            f"The {what} of {self.name} failed: `{one_line(step.command, 200)}`: {how}.",
            diagnose(log.replace(f"{self._copy.root}/", "")).text,
        ]
        if what == "build" and self._plan.request.build is None:
            lines.append(
                "That build was discovered. Give yours with --build, or --build '' for none."
            )
        if what == "run" and measured.status == _NOT_FOUND and (made := self._built_programs()):
            lines.append(f"The build made these programs: {format_list(made, 8)}.")
        if measured.status == 128 + signal.SIGPIPE:
            lines.append("Every command of a pipe must succeed. Use `sed -n 1,9p` for `head`.")
        if _REFUSED_WRITE.search(log):
            lines.append(
                "A run can write only in its copy. Have it write by a relative path, and name "
                "that with --output."
            )
        raise ComparisonError("\n".join(filter(None, lines)))
