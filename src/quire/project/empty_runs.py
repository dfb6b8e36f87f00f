"""Telling from its log that a test runner ran nothing, which most of them call a success."""

import re

_NO_TESTS_RAN = re.compile(
    r"^(No tests were found|No test configuration file found|No (suitable )?tests defined"
    r"|Ran 0 tests|.{0,9}No tests to run|=* ?no tests ran|ERROR: usage: |running 0 tests"
    r"|ok .{0,300}\[no tests to run\]|\? .{0,300}\[no test files\])",
    re.MULTILINE,
)
# Cargo and Go report on each part of a project, and one with tests is enough.
_SOME_TESTS_RAN = re.compile(r"^(running [1-9]|ok\s[^\[\n]*$|--- FAIL|FAIL|FAILED )", re.MULTILINE)


def ran_no_tests(log: str) -> bool:
    """Tell from its log whether a test runner ran nothing, which most of them call a success."""
    return bool(_NO_TESTS_RAN.search(log)) and not _SOME_TESTS_RAN.search(log)
