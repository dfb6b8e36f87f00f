"""Asking the compiler which errors a change brought into a file."""

import asyncio
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from quire.core.errors import ToolError
from quire.core.process import Launch, Runner
from quire.core.records import Record
from quire.core.tool import RunnerSource
from quire.project.compilers.command import SourceFile
from quire.project.compilers.faults import Fault, gist, on_changed_lines
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import trusted_search_path
from quire.workspace.files import real_path

_WALL_SECONDS = 2
# A second of CPU, no core file, and 4 GB of memory, since a file can include /dev/zero.
_LIMITED = ("sh", "-c", 'ulimit -t 1; ulimit -c 0; ulimit -v 4000000; exec "$@"', "sh")
_RETRY_SECONDS = 900
_too_slow: dict[Path, float] = {}
"""When each file that took too long may be tried again."""

_ERROR = re.compile(r"(?im)^(.+?):(?:(\d+):(?:[\d-]+:)?)? (fatal )?error: (.*)")
_INCLUDED = re.compile(r"(?m)^\.+ (.+)")
_KILLED = re.compile(r"Killed signal|: Killed|CPU time limit|out of memory")
_NOT_FOUND = re.compile(r"Can(?:no|')t open|No such file|file not found")
_NEEDS_FLAG = re.compile(r"only available (?:with|from)|(?:use|with|compile with) '?-(?:f|std=)")
_MACRO = re.compile(r"(?i)'([a-z_]\w+)'")


class _Diagnostics(Record, frozen=True):
    """The errors of one run, in order. Those in other files have the line 0."""

    errors: Sequence[Fault] = ()
    needs_flag: bool = False
    """Whether the compiler says that some flag would allow what it rejects."""


async def new_compiler_faults(
    source: SourceFile, runner_for: RunnerSource, hidden: Callable[[Path], bool]
) -> list[Fault] | None:
    """Return the errors that a saved change brought in, or None if the compiler cannot tell."""
    if monotonic() < _too_slow.get(source.path, 0):
        return None
    try:
        command = await asyncio.to_thread(source.command)
        if not (command and (runner := await runner_for([*command, str(source.path)]))):
            return None
        return await _CompilerRuns(source, command, runner, hidden).new_faults()
    except TimeoutError:
        _too_slow[source.path] = monotonic() + _RETRY_SECONDS
    except (OSError, ToolError, ValueError):  # the file is saved, and the call has not failed
        pass
    return None


class _CompilerRuns(Record, frozen=True):
    """A compiler's runs on a file as it is and, if that has errors, as it was."""

    source: SourceFile
    command: Sequence[str]
    runner: Runner
    hidden: Callable[[Path], bool]

    async def new_faults(self) -> list[Fault] | None:
        source = self.source
        # As the main file, a header would ignore its `#pragma once`.
        given = [f"-include{source.path}", "-"] if source.is_header else [str(source.path)]
        now = await self._run(given)
        if not now.errors:
            return []
        if not any(line for line, _ in now.errors) or self._may_be_the_flags(now):
            return None
        modules = source.modules
        if modules is not None and await asyncio.to_thread(modules.is_stale):
            return None
        old = await self._run(["-"], source.before) if source.before else _Diagnostics()
        faults = _until_trouble_elsewhere(now.errors, old.errors)
        if old.errors:
            faults = on_changed_lines(faults, old.errors, source.before, source.after)
        if faults and source.includer:  # a header may count on what is included before it
            in_use = {line for line, _ in (await self._run([str(source.includer)])).errors}
            faults = [fault for fault in faults if fault[0] in in_use]
        elif source.is_header and old.errors:
            return None
        first: dict[int, str] = {}
        for line, message in faults:
            first.setdefault(line, message)
        return list(first.items())

    def _may_be_the_flags(self, now: _Diagnostics) -> bool:
        """Tell whether the build may pass a flag or define a macro that would mend the errors."""
        if not (hints := self.source.hints):
            return False
        names = {name for line, text in now.errors if line for name in _MACRO.findall(gist(text))}
        defined = re.findall(r"-D *(\w+)", hints)
        for listed in re.findall(r"(?i)(?:definitions|AC_DEFINE\w*) *\(([^)]*)", hints):
            defined += re.findall(r"\b[A-Z_][A-Z_\d]+\b", listed)
        return now.needs_flag or not {*map(str.lower, names)}.isdisjoint(map(str.lower, defined))

    async def _run(self, inputs: Sequence[str], text: str = "") -> _Diagnostics:
        output = OutputCapture()
        env = {"PATH": trusted_search_path(self.source.root), "LC_ALL": "C"}
        # gfortran writes modules to its working folder, and looks there before anywhere else.
        with TemporaryDirectory(prefix="quire-compiler-", ignore_cleanup_errors=True) as folder:
            argv = [*_LIMITED, *self.command, *inputs]
            stdin = text.encode(errors="replace")
            launch = Launch(argv, real_path(Path(folder)), _WALL_SECONDS, env, stdin)
            status = await self.runner.run(launch, output)
        if status == 0:
            return _Diagnostics()
        said = output.text
        if status > 128 or _KILLED.search(said):
            raise TimeoutError
        forced = re.findall(r"(?m)^-i(?:nclude|macros)(.+)", "\n".join(self.command))
        if any(self.hidden(real_path(Path(p))) for p in {*_INCLUDED.findall(said), *forced}):
            raise ToolError("The compiler has read a secret file.")
        errors = [self._fault(found, bool(text)) for found in _ERROR.findall(said)]
        return _Diagnostics(errors or [(0, "no answer")], bool(_NEEDS_FLAG.search(said)))

    def _fault(self, found: tuple[str, str, str, str], is_piped: bool) -> Fault:
        file, line, fatal, message = found
        path = self.source.path
        if not line and message.startswith("Unexpected end of file"):
            return self.source.after.rstrip().count("\n") + 1, "Unexpected end of file"
        is_own = file == "<stdin>" if is_piped else real_path(Path(file)) == path
        is_placed = is_own and line and not (fatal or _NOT_FOUND.search(message))
        return int(line) if is_placed else 0, message


def _until_trouble_elsewhere(errors: Sequence[Fault], old: Sequence[Fault]) -> list[Fault]:
    """Return the file's own errors, up to a new one outside it, from which the rest may follow."""
    own = []
    for fault in errors:
        if fault[0]:
            own.append(fault)
        elif fault not in old:
            break
    return own
