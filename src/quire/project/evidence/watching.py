"""Learning each runner's own status and output, wherever it stands in a command line.

A script is put in front of each. So a pipe, a redirection or `|| true` hides nothing, and the
arguments, the folder and the variables are those that the runner really had.
"""

import os
import re
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from quire.core.records import Record
from quire.core.text import MB
from quire.project.evidence.assessor import EndedCommand
from quire.project.evidence.runners import find_runner, program_starts
from quire.project.evidence.variables import READ_BY_RUNNERS
from quire.safety.invocations import SHELLS, Invocation, parse_command_line
from quire.safety.routine import is_build_or_test, is_history_checkout, is_read_only
from quire.safety.shell import PlacedCommand, placed_commands
from quire.workspace.capture import decode_output

_SCRIPT = "watch.bash"
_MAX_RECORD = 25 * MB
_MAX_NESTING = 3
_FUNCTION_NAME = re.compile(r"(?<=\bfunction )\w++|\b\w++(?= ?\(\))")
# Another launcher, such as `srun`, may start its shell on a machine that lacks the script.
_LOCAL_LAUNCHERS = re.compile(r"(time |timeout (-\S+ |[\d.]+[smh]? )+)*")


class WatchedCommand(Record, frozen=True):
    """A check in a command line. `is_followed` if something after it may change files."""

    text: str
    is_followed: bool


class WatchedLine:
    """A command line, with a record kept of each check in it.

    `known` are the words of other commands to watch than those of the usual runners. A build is
    left alone if its program's name is `redefined` as a function or an alias, earlier or here.
    """

    def __init__(
        self, line: str, known: Sequence[list[str]], redefined: Collection[str] = ()
    ) -> None:
        self._line = line
        self._known = known
        self._redefined = {*redefined, *_FUNCTION_NAME.findall(line)}
        self._folder = ""
        self.checks: list[WatchedCommand] = []
        self.command = self._rewrite(line, is_followed=False, depth=0)
        """The line to run in place of the given one."""

    @property
    def only_checks(self) -> bool:
        """Whether the line does nothing but check, build and read."""
        return not self._may_write(self._line)

    def ended_commands(
        self, redact: Callable[[str], str], *, was_stopped: bool
    ) -> list[tuple[WatchedCommand, EndedCommand]]:
        """Return the checks that ran, in the order in which they ended, and drop the records."""
        found = []
        for name in os.listdir(self._descriptor) if self.checks else ():  # noqa: PTH208
            if started := re.fullmatch(r"((\d+)\.\d+)\.started", name):
                with suppress(OSError, ValueError, IndexError):  # the command has spoilt it
                    run = self._load(started[1], redact)
                    if run.status is not None or was_stopped:
                        found.append((self.checks[int(started[2])], run))
        if self.checks:
            self._remove()
        return sorted(found, key=lambda pair: (pair[1].ended, pair[1].started))

    def _rewrite(self, line: str, *, is_followed: bool, depth: int) -> str:
        source = line.encode(errors="surrogateescape")
        is_linear = parse_command_line(line).is_linear
        commands = placed_commands(source)
        for each in reversed(commands):
            if each.is_background:  # it may outlive the records, and `$!` must be its own pid
                continue
            later = [c for c in commands if c.start > each.start or not is_linear]
            if self._is_check(each.texts):
                follows = is_followed or any(map(self._is_writer, later))
                text = os.fsdecode(source[each.start : each.end])
                self.checks.append(WatchedCommand(text, follows))
                at = each.word_starts[_keyword_count(each.texts)]
                source = source[:at] + self._watcher() + source[at:]
            elif depth < _MAX_NESTING and (script := _inline_script(each)):
                follows = is_followed or any(map(self._is_writer, later))
                inner = self._rewrite(script, is_followed=follows, depth=depth + 1)
                if inner != script:
                    quoted = os.fsencode(shlex.quote(inner))
                    source = source[: each.word_starts[-1]] + quoted + source[each.end :]
        return source.decode(errors="surrogateescape")

    def _is_check(self, words: Sequence[str]) -> bool:
        words = list(words[_keyword_count(words) :])
        if words[1:2] == ["-m"] and "$" in words[0]:  # as in `$PYTHON -m pytest`
            words[0] = "python"
        starts = (words[at:] for at, _ in program_starts(words))
        is_known = any(rest[: len(each)] == each for rest in starts for each in self._known)
        call = find_runner(words)
        return is_known or bool(call and (call.kind != "build" or words[0] not in self._redefined))

    def _is_writer(self, command: PlacedCommand) -> bool:
        return not self._is_check(command.texts) and self._may_write(command.statement)

    def _may_write(self, line: str) -> bool:
        parts = parse_command_line(line).invocations
        return not all(each.wraps or self._is_harmless(each) for each in parts)

    def _is_harmless(self, part: Invocation) -> bool:
        words = [word.text for word in part.part.words]
        if not words or self._is_check(words) or is_build_or_test(part):
            return True
        is_filter = part.name in ("tee", "awk", "uniq", "sed", "less") and not part.has_option("i")
        return (is_filter or is_read_only(part)) and not part.has_output_file

    @property
    def has_checkout(self) -> bool:
        """Whether git may put other files in place for a while, as `git stash` does."""
        return is_history_checkout(self._line)

    def _watcher(self) -> bytes:
        """Return the words that go in front of the check that was added last."""
        if not self._folder:
            self._folder = tempfile.mkdtemp(prefix="quire-check-")
            self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            self._remove = weakref.finalize(self, _remove, self._folder, self._descriptor)
            shutil.copyfile(Path(__file__).with_name(_SCRIPT), Path(self._folder, _SCRIPT))
        # With -p, bash takes in no function that could stand in for a program.
        bash = shutil.which("bash", path=os.defpath) or "bash"
        words = bash, "-p", f"{self._folder}/{_SCRIPT}", str(len(self.checks) - 1)
        return os.fsencode(f"{shlex.join(words)} ")

    def _load(self, record: str, redact: Callable[[str], str]) -> EndedCommand:
        header, started = self._read(f"{record}.started")
        folder, program, count, *rest = os.fsdecode(header).split("\0")[:-1]
        status, ended, log = None, 2**63, b""
        with suppress(FileNotFoundError):
            log, _ = self._read(f"{record}.log")
        with suppress(FileNotFoundError):
            digits, ended = self._read(f"{record}.ended")
            status = int(digits)
        return EndedCommand(
            rest[: int(count)],
            Path(folder).resolve(),
            status,
            redact(decode_output(log)),
            started,
            ended,
            dict(self._own_variables(rest[int(count) :])),
            str(Path(folder, program)),
        )

    def _own_variables(self, assignments: list[str]) -> Iterator[tuple[str, str]]:
        for name, _, value in (each.partition("=") for each in assignments):
            is_own = name not in os.environ or f"{name}=" in self._line
            if is_own or READ_BY_RUNNERS.fullmatch(name):
                yield name, value

    def _read(self, name: str) -> tuple[bytes, int]:
        """Return a record's content and time. A command may have left a link in its place."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with os.fdopen(os.open(name, flags, dir_fd=self._descriptor), "rb") as file:
            return file.read(_MAX_RECORD) or b"", os.fstat(file.fileno()).st_mtime_ns


def _remove(folder: str, descriptor: int) -> None:
    os.close(descriptor)
    shutil.rmtree(folder, ignore_errors=True)


def _keyword_count(words: Sequence[str]) -> int:
    """Count the words at the start that only the shell can run."""
    keywords = ("time", "-p", "exec", "command")
    return next((at for at, word in enumerate(words) if word not in keywords), len(words))


def _inline_script(command: PlacedCommand) -> str | None:
    """Return the script of a `bash -c 'SCRIPT'`, if the outer shell expands nothing in it."""
    texts = command.texts
    if len(texts) < 3 or not _LOCAL_LAUNCHERS.fullmatch("".join(f"{w} " for w in texts[:-3])):
        return None
    is_shell = Path(texts[-3]).name in SHELLS and re.fullmatch(r"-\w*c", texts[-2])
    return command.words[-1].value if is_shell else None
