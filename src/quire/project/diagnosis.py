"""Diagnosis of a build or test log: the few lines that say what went wrong.

Each pattern is tried at the start of a line, and may span several. Lines are clipped first, and a
run of lines is either bounded or cannot fail, so that matching takes linear time.
"""

import re
from collections.abc import Iterable, Iterator

from quire.core.records import Record
from quire.core.text import byte_length, format_count, one_line
from quire.project.logs import plain_log

_INDENTED = r"(?:\n[ \t].*)*+"
_PARAGRAPHS = r"(?:\n\n?[ \t].*)*+"
_LOCATION = r"[^:\n]++:\d++(?::\d++)?+:"
_GAP = r"(?:\n(?:[ \t].*|$)){0,12}+\n"


def _until(end: str) -> str:
    return rf"(?:\n(?!{end}).*)*+"


_CTEST = r" *+\d++/\d++ Test +#\d++: "
_MESON = r" *+\d++/\d++ "
_MESON_FAILURE = r" (?:FAIL|ERROR|TIMEOUT|UNEXPECTEDPASS) +[\d.]+s"
_MPI_LINE = r"(?:\[[^\s\]]++\] )?\*\*\* "
_SLURM_ECHO = (
    r"\S++ tasks? [\d,-]++: (?:Exited with|Killed|Terminated)"
    r"|\*\*\* STEP \S++ ON \S++ CANCELLED AT \S++ \*"
)
_SECONDS = r"\([\d.]+ ?m?s\)"

ERRORS = (
    # gfortran gives one or two places and their source before it says whether it is an error.
    rf"(?:{_LOCATION}{_GAP}){{1,2}}(?:Fatal )?Error: .*",
    # gcc, clang, flang, Meson and mypy
    rf"(?:{_LOCATION} +required from here{_GAP})?{_LOCATION} (?:fatal )?(?:error|ERROR): .*"
    rf"(?:\n(?:[ \t]|{_LOCATION} note: ).*)*+",
    # nvcc, ifx, ifort and tsc
    r"[^(\n]++\(\d++(?:,\d++)?\): (?:catastrophic )?error\b.*(?:\n(?:[ \t].*|-*+\^))*+",
    r"\S++ - error TS\d+: .*",
    # Linkers
    r"(?:.*: [Ii]n function .*\n)?.*: (?:undefined reference to|multiple definition of) .*",
    rf"Undefined symbols for architecture .*{_INDENTED}",
    r"(?:\S*/)?ld(?:\.\w+)?: (?:error: |cannot |library not found).*(?:\n>>> .*)*+",
    # Build systems
    rf"CMake Error\b.*{_PARAGRAPHS}(?:\nCall Stack.*{_INDENTED})?",
    r"ninja: error: (?!rebuilding).*",
    r"(?:\S++ )?\*\*\* (?:No rule to make target.*|.*\.  Stop\.)",
    r"No tests were found!!!|Unable to find executable: .*",
    # rustc and ruff name the place on the second line.
    r"(?:error\b|invalid-syntax|[A-Z]++\d++ |(?!warning|note|help)[a-z-]++: ).*\n *+--> .*"
    r"(?:\n *+\d*+ *+[|=].*)*+",
    rf"thread '.* panicked at .*{_until('$|note: |stack backtrace')}",
    # Go, flake8 and ruff's short form
    rf"(?:vet: )?[^\s:]++(?:(?<=\.go)|(?<=\.py)):\d++:\d++: (?!note|warning).*{_INDENTED}",
    r" *+--- FAIL: .*(?:\n ++(?!--- ).*)++",
    r"panic: .*(?:(?:\n.*){1,30}?\n\t.*_test\.go:\d+)?",
    # pytest gives the place before the source with --tb=short, and otherwise after the message.
    rf"(?:{_LOCATION} in .*{_GAP}|> .*{_GAP})?E   .*"
    rf"(?:\nE(?: .*|$))*+(?:\n\n{_LOCATION}(?: \w+)?$)?",
    # node's test runner, jest and GoogleTest
    rf" *+not ok \d++ (?!.*# TODO).*{_INDENTED}",
    rf" *+✖ .* {_SECONDS}(?:\n ++[^✖✔▶ ].*)++",
    r"  ● (?!Console).*(?:\n\n?    .*)*+",
    rf"{_LOCATION} Failure" + _until(r"$|\["),
    # Unity
    rf"{_LOCATION}\w++:FAIL\b.*",
    # Sanitizers and the Fortran run-time libraries
    rf"(?:==\d+==)?(?:ERROR|WARNING): \w+Sanitizer: .*(?:\n(?:READ|WRITE|==\d|$).*){{0,3}}+"
    rf"(?:\n.* leak of .*)?{_INDENTED}",
    rf"{_LOCATION} runtime error: .*",
    r"(?:At line \d+ of file .*\n)?Fortran runtime error: .*",
    r"ERROR STOP\b.*|forrtl: (?:severe|error) .*|Program received signal .*",
    # Open MPI and MPICH
    rf"{_MPI_LINE}An error occurred in .*(?:\n{_MPI_LINE}(?!MPI_ERRORS_ARE| ).*)*+",
    r"(?:(?:MPICH ERROR .* - )?Abort\(\d++\)[^:\n]*+: )?Fatal error in \w++: .*"
    r"(?:\n\w++\(\d++\)\.*+: .*)*+",
    # A program that is missing, or that speaks of no file
    r".*: (?:command not found|No module named \S+)$|\S*sh: \d+: .*: not found$",
    r"g?make\S*: \S+: No such file or directory",
    r"(?!collect2|ninja)[\w+./-]++: (?:[Ff]atal )?[Ee]rror: "
    rf"(?!linker command failed|{_SLURM_ECHO}).*",
)
"""Errors that say the most at their start."""

TRACEBACKS = (
    rf'(?:Traceback \(most recent call last\):|  File ".*", line \d+$){_INDENTED}'
    r"(?:\n\w.*(?:(?<=Error:)(?:\n\n?[\w (].*){1,6})?)?",
)
"""Errors that say the most at their end. NumPy's assertions put their message on further lines."""

FAILED_RUNS = (
    rf"{_CTEST}.*(?:\*\*\*(?!Skipped|Not Run)|Subprocess aborted).*"
    + _until(rf"{_CTEST}| *+Start +\d+: |\d+% tests passed"),
    rf"{_MESON}.*{_MESON_FAILURE}.*\n>>> .*" + _until(rf"{_MESON}|Summary of Failures|Ok: "),
)
"""A runner's line about a failed program, and then whatever that program printed."""

LAST_RESORTS = (
    rf"(?:error|ERROR|(?:Fatal )?Error)(?:\[\w+\])?: .*{_PARAGRAPHS}",
    r"(?:.+\n){0,5}?<ERROR> .*",
)
"""Usually the echo of an earlier error, so shown only when there is no other."""

FAILED_TESTS = (
    r"\t *+\d++ - (.+) \((?!Skipped|Disabled)[\w ]+\)(?: .*)?$",  # CTest
    rf"{_MESON}(.*?\S) *{_MESON_FAILURE}",
    r'<ERROR> Execution (?:failed )?for object " (.+) "',  # fpm
    r"(?:FAILED|ERROR) (\S+\.py(?:::.+?)?)(?: - .*)?$",  # pytest
    r"(?:FAIL|ERROR): (\w+ \([\w.]+\))",  # unittest
    r"test (.+) \.\.\. FAILED$",  # Cargo
    r" *+--- FAIL: (\S+)",  # Go
    r" *+not ok \d++ - (?!.*# TODO)(.+)",  # node
    rf" *+✖ (.+) {_SECONDS}$",
    r"  ● (?!Console)(.+)",  # jest
    r"\[  FAILED  \] (\S+\.[^\s,]+)",  # GoogleTest
)
"""Lines that report a failed test. Each has one group, the test's name."""

TALLIES = (
    r"\d+% tests passed.*",  # CTest
    r"Ok: +\d+(?:\n[A-Z][\w ]+: +\d+)++",  # Meson
    r"(?:=++ )?(?:\d+ (?:passed|failed|errors?|skipped|deselected)\b|no tests ran).* in [\d.]+s.*",
    r"Ran \d+ tests? in .*\n\n\w.*",  # unittest
    r"test result: (?!ok\. 0 passed; 0 failed; 0 ignored; 0 measured; 0 f).*",  # Cargo
    r"[#ℹ] tests \d+(?:\n[#ℹ] (?:suites|pass|fail) \d+)++",
    r"Tests: +\d.*",  # jest
    r"# TOTAL: +\d+(?:\n# [A-Z]+: +\d+)++",  # Automake
    r"\[  PASSED  \] \d+ tests?\.(?:\n\[  FAILED  \] \d+ tests?)?",  # GoogleTest
    r"Found \d+ errors?\b.*",  # ruff, mypy and tsc
)


_MAX_ERRORS = 5
_ERROR_LINES = 14
_ERROR_BYTES = 800
_NAME_BYTES = 600
_TAIL_BYTES = 2000


def _any_of(**kinds: Iterable[str]) -> re.Pattern[str]:
    groups = (f"(?P<{kind}>{'|'.join(table)})" for kind, table in kinds.items())
    return re.compile(f"^(?=.)(?:{'|'.join(groups)})", re.MULTILINE)


_ERROR = _any_of(run=FAILED_RUNS, error=ERRORS, traceback=TRACEBACKS)
_LAST_RESORT = _any_of(error=LAST_RESORTS)
_FAILED_TEST = _any_of(test=FAILED_TESTS)
_TALLY = _any_of(tally=TALLIES)
_LIBRARY_FRAME = re.compile(r'\n  File ".*/lib(?:64)?/python3.*(?:\n    .*)*+')
_DECORATION = re.compile(r"[ |―✀]*$|>>> .*MALLOC_PERTURB_")


class Diagnosis(Record, frozen=True):
    """The first errors of a log, and how many are `left_out`.

    With none, it has the log's `tail`.
    """

    errors: tuple[str, ...] = ()
    failed_tests: tuple[str, ...] = ()
    tally: str = ""
    left_out: int = 0
    tail: str = ""

    @property
    def text(self) -> str:
        """The diagnosis for a model to read, in less than 5.5 KB."""
        parts = [self.tally, self._failed_line, *self.errors]
        if self.left_out:
            parts.append(f"[{format_count(self.left_out, 'more error')} left out]")
        if self.tail:
            parts.append(f"The log ends:\n{self.tail}")
        return "\n\n".join(filter(None, parts))

    @property
    def _failed_line(self) -> str:
        names = _first_lines(self.failed_tests, _NAME_BYTES)
        if more := len(self.failed_tests) - len(names):
            names.append(f"and {more} more")
        return f"Failed: {', '.join(names)}" if names else ""


def diagnose(log: str) -> Diagnosis:
    """Pick out the first errors, the failed tests and the tally, in time linear in the log."""
    log = plain_log(log)
    errors = _deduplicate(_find_errors(log, _ERROR)) or _deduplicate(
        _find_errors(log, _LAST_RESORT)
    )
    names = (next(filter(None, found.groups()[1:])) for found in _FAILED_TEST.finditer(log))
    failed = tuple(dict.fromkeys(names))
    tallies = _TALLY.findall(log)
    tally = one_line(re.sub("\n+", ", ", tallies[-1].strip("= ")), 150) if tallies else ""
    # A tally alone describes a run that passed, but a name alone does not say why a test failed.
    explained = errors or (tally and not failed)
    return Diagnosis(
        errors=tuple(errors[:_MAX_ERRORS]),
        failed_tests=failed,
        tally=tally,
        left_out=len(errors[_MAX_ERRORS:]),
        tail="" if explained else "\n".join(_last_lines(_content_lines(log), 30, _TAIL_BYTES)),
    )


def _find_errors(log: str, pattern: re.Pattern[str]) -> Iterator[str]:
    for found in pattern.finditer(log):
        text = _LIBRARY_FRAME.sub("", found[0]) if found.lastgroup == "traceback" else found[0]
        head, *body = _content_lines(text) or [""]
        room = _ERROR_BYTES - byte_length(head)
        if found.lastgroup == "error":
            kept = _first_lines(body[:_ERROR_LINES], room)
        else:
            kept = _last_lines(body, _ERROR_LINES, room)
        if found.lastgroup == "run" and kept != body:
            # A long run's own first error says more than its last lines.
            cause = next(_find_errors("\n".join(body), pattern), "")
            kept = _first_lines(_content_lines(cause), room) or kept
        yield "\n".join([head, *kept]).encode()[:_ERROR_BYTES].decode(errors="ignore")


def _deduplicate(errors: Iterable[str]) -> list[str]:
    """Drop repeats, counting all the uses of one missing symbol as one."""
    first: dict[str, str] = {}
    for error in errors:
        _, missing, symbol = error.partition("undefined reference to")
        first.setdefault(symbol if missing else error, error)
    return list(first.values())


def _content_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if not _DECORATION.match(line)]


def _first_lines(lines: Iterable[str], room: int) -> list[str]:
    """Return the leading lines that fit in a number of bytes, with their separators."""
    kept = []
    for line in lines:
        if (room := room - byte_length(line) - 2) < 0:
            break
        kept.append(line)
    return kept


def _last_lines(lines: list[str], limit: int, room: int) -> list[str]:
    return _first_lines(reversed(lines[-limit:]), room)[::-1]
