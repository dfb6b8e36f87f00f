"""What a test runner's log says of the run as a whole, whatever its exit status was."""

import re

_SOME = r"[1-9]\d*+"
_PYTEST = rf"(?:=++ )?(?:\d++ \w++, )*?{_SOME} {{}}\b.* in [\d.]+s"

_PASSES_OF = {
    "pytest": (
        _PYTEST.format("x?passed"),
        r"[.sxX]*?[.X][.sxX]*+ ++\[ *\d+%\]$",  # all that `pytest -qq` prints
        r"Ran (?P<ran>[1-9]\d*+) tests? in .*\n\nOK(?! \(skipped=(?P=ran)\))",  # unittest
    ),
    "CMake": (r" *+\d++/\d++ Test +#\d++: .* Passed ",),
    "Meson": (rf"Ok: +{_SOME}",),
    "Cargo": (rf"test result: \w++\. {_SOME} passed",),
    "Go": (r"ok\s[^\[\n]*$",),  # and TAP
}
_PASSES = (
    *(pattern for patterns in _PASSES_OF.values() for pattern in patterns),
    rf"[#ℹ] (?:pass|PASS:) +{_SOME}",  # node and Automake
    rf"Tests: .*\b{_SOME} passed",  # jest
    rf"\[  PASSED  \] {_SOME}",  # GoogleTest
    rf"(?:\[INFO\] )?Tests run: {_SOME}",  # Maven
    r" *+Testing \S++ tests passed",  # Julia
)
_FAILURES = (
    _PYTEST.format("(?:failed|errors?)"),
    rf"\d+% tests passed, {_SOME} tests failed",
    rf"(?:Fail|Timeout): +{_SOME}",
    r"FAILED \((?:failures|errors)=",
    r"test result: FAILED",
    r"FAIL\t\S",
    rf"[#ℹ] (?:fail|FAIL:|ERROR:) +{_SOME}",
    rf"Tests: +{_SOME} failed",
    rf"\[  FAILED  \] {_SOME} tests?",
)
_NOTHING_RAN = (
    r"No tests were found|No test configuration file found|No (?:suitable )?tests defined",
    r"Ran 0 tests|OK \(skipped=|.{0,9}No tests to run|running 0 tests|test result: ok\. 0 passed",
    r"=* ?no tests ran|s++ ++\[100%\]$|Ok: +0$|\[  PASSED  \] 0 tests",
    _PYTEST.format("(?:skipped|deselected)"),
    r" *+\d++/\d++ Test +#\d++: .*\*\*\*(?:Skipped|Not Run \(Disabled\))",
    r"ok\s.{0,300}\[no tests to run\]|\?\s.{0,300}\[no test files\]",
)
_NOT_STARTED = (
    r"ERROR: (?:usage: |file or directory not found|not found: )",
    r".{0,200}: No module named '?(?:pytest|coverage)'?$",
    r"g?make: \*\*\* (?:No rule to make target .\w+.\.  Stop|No targets|.*directory\.  Stop)",
    r"g?make: (?:Nothing to be done for .(?:tests?|check).|.(?:tests?|check). is up to date)",
    r"ninja: (?:error: (?:unknown target|loading 'build.ninja')|fatal: chdir)",
    r"Error: (?:could not load cache|not a CMake build directory|.* is not a directory$)",
    r"Failed to change working directory to |npm (?:ERR!|error) Missing script",
)
_ENDED_EARLY = (r"!++ (?:_pytest\.outcomes\.Exit|KeyboardInterrupt)\b",)
_PYTEST_LEFT_AT_START = (r"Exit: ",)


def has_passes(log: str) -> bool:
    return _has_line(log, _PASSES)


def prints_tally(system: str) -> bool:
    return system in _PASSES_OF


def lacks_tally(log: str, system: str) -> bool:
    """Tell whether a runner that counts its passes has counted none in a log."""
    return prints_tally(system) and not _has_line(log, _PASSES_OF[system])


def has_failures(log: str) -> bool:
    """Tell whether a tally counts a failure, which a script around the runner may have hidden."""
    return _has_line(log, _FAILURES)


def ended_early(log: str, *, is_pytest: bool) -> bool:
    """Tell whether a runner stopped before its last test, which `pytest.exit` can do with 0."""
    never_began = is_pytest and _has_line(log, _PYTEST_LEFT_AT_START) and not has_passes(log)
    return never_began or _has_line(log, _ENDED_EARLY)


def ran_nothing(log: str) -> bool:
    """Tell whether a runner found no test, skipped them all, or was called wrongly."""
    is_empty = _has_line(log, _NOTHING_RAN) or _has_line(log, _NOT_STARTED)
    return is_empty and not (has_passes(log) or has_failures(log))


def _has_line(log: str, patterns: tuple[str, ...]) -> bool:
    return bool(re.search(f"^(?:{'|'.join(patterns)})", log, re.MULTILINE))
