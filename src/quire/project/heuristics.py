"""Heuristics on whether checks really passed: a claim in an answer, and an empty test run."""

import re

_MAX_CHARS = 20_000  # characters at the end of an answer

_CHECK = r"\b(?:\w*tests?(?:_[\w.]+|\.\w+)?|checks?|suite|build|everything)\b"
_PASSED = (
    r"(?:pass(?:es|ed|ing)?|green|ok|succeed(?:s|ed)?|successful(?:ly)?)\b"
    r"(?! (?:a|an|the|its|it|none)\b)"  # with an object, it passes an argument
)
_CLAIM = (
    rf"{_CHECK}\W+(?:(?!to |that )[\w/]+,? ){{0,3}}?{_PASSED}"
    rf"|\bpass(?:es|ed|ing) (?:\w+ ){{0,2}}?{_CHECK}|\b\d+ passed\b"
)
_HEDGE = (
    r"\b(?:not?|never|should|would|will|may|might|if|whether|until|unless|to confirm)\b|n['’]t\b"
)
_SOME_FAILED = r"\b(?:[1-9]\d*|one|two|some) (?:\w+ )?fail"

_NO_TESTS_RAN = re.compile(
    r"^(No tests were found|No test configuration file found|No (suitable )?tests defined"
    r"|Ran 0 tests|.{0,9}No tests to run|=* ?no tests ran|ERROR: usage: |running 0 tests"
    r"|ok .{0,300}\[no tests to run\]|\? .{0,300}\[no test files\])",
    re.MULTILINE,
)
# Cargo and Go report on each part of a project, and one with tests is enough.
_SOME_TESTS_RAN = re.compile(r"^(running [1-9]|ok\s[^\[\n]*$|--- FAIL|FAIL|FAILED )", re.MULTILINE)


def has_pass_claim(answer: str) -> bool:
    """Tell whether an answer, read as English, says without hedging that a check passed."""
    for clause in re.split(r"[.!?;]\s|\n|\bbut\b", answer[-_MAX_CHARS:].lower().replace("`", "")):
        claim = re.search(_CLAIM, clause[:1_000])
        if claim and not (
            re.search(_HEDGE, clause[: claim.end()]) or re.search(_SOME_FAILED, clause)
        ):
            return True
    return False


def is_empty_test_run(log: str) -> bool:
    """Tell from its log whether a test runner ran nothing, which most of them call a success."""
    return bool(_NO_TESTS_RAN.search(log)) and not _SOME_TESTS_RAN.search(log)
