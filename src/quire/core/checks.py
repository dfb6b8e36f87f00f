"""What is known of a check's run, and the one rule by which checks make a tree tested."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Protocol, TypeVar

from msgspec.structs import replace

from quire.core.records import Record
from quire.core.text import format_list, one_line

CheckKind = Literal["test", "build", "lint", "validation", "comparison", "other"]
Scope = Literal["whole", "part", "none"]

BUILD = "build"
"""What stands for the project's build among the names of its suites."""

_APART_FROM_TESTS = ("lint", "comparison")
_KIND_NAMES = {
    "build": "a build",
    "lint": "a linter",
    "validation": "the validation contract",
    "comparison": "a comparison",
}


class CheckFacts(Record, frozen=True, omit_defaults=False):
    """What a check ran and found, beyond whether it passed."""

    kind: CheckKind = "other"
    summary: str = ""
    """The result in a line, such as a runner's own tally."""
    error: str = ""
    """The first error of a check that failed."""
    suites: tuple[str, ...] = ()
    """Those that it ran."""
    scope: Scope = "part"
    """How much of them it ran on the project's files. With `none` it counts for nothing."""
    caveat: str = ""
    """A clause that says why a test's scope is not `whole`."""
    project_suites: tuple[str, ...] = ()
    """All that the project had at the time."""


class CheckResult(Protocol):
    """A check's result, as any ledger or receipt holds it."""

    @property
    def check(self) -> str: ...
    @property
    def passed(self) -> bool: ...
    @property
    def facts(self) -> CheckFacts: ...


_Result = TypeVar("_Result", bound=CheckResult)


def standing_results(results: Iterable[_Result]) -> list[_Result]:
    """Return, oldest first, the results that count and that no later one has replaced."""
    standing: list[_Result] = []
    for new in results:
        if new.facts.scope != "none":
            standing = [*(old for old in standing if not _replaces(new, old)), new]
    return standing


def _replaces(new: CheckResult, old: CheckResult) -> bool:
    """Tell whether `new` ran all that `old` did, however either was spelt."""
    if new.facts.scope == "whole" and old.facts.suites and (new.passed or not old.passed):
        covered = set(new.facts.suites).issuperset(old.facts.suites)
        return covered or new.check == old.check
    is_narrower = new.passed and not old.passed and old.facts.scope == "whole"
    return new.check == old.check and not is_narrower


def untested_reason(results: Sequence[CheckResult]) -> str | None:
    """Return why a tree is not tested, or None if it is. `results` are its own, oldest first.

    It is tested if each of the project's suites passed in whole, and nothing has failed since.
    An earlier failure of a build or a test stands too, unless what failed has passed since.
    """
    passed = set[str]()
    needed = set[str]()
    for each in results:
        facts = each.facts
        if not each.passed and facts.scope != "none":
            passed = passed - set(facts.suites) if set(facts.suites) & needed else set()
        elif facts.scope == "whole":
            passed.update(facts.suites)
            needed = set(facts.project_suites) or needed
    failed = [each for each in standing_results(results) if not each.passed]
    missing = needed - passed
    if needed and not missing and all(each.facts.kind in _APART_FROM_TESTS for each in failed):
        return None
    if failed:
        return f"{format_list([quoted_name(each) for each in failed], 3)} failed on this tree"
    if missing and (failed := [each for each in results if not each.passed]):
        return f"{quoted_name(failed[-1])} failed, and the whole suite has not passed since"
    if missing:
        return f"the project's tests include {format_list(sorted(missing), 3)}, which did not run"
    if limited := [each for each in results if each.facts.caveat]:
        last = limited[-1]
        verdict = "does not count" if last.facts.scope == "none" else "is not the whole suite"
        return f"{quoted_name(last)} {verdict}, as {last.facts.caveat}"
    if results:
        kinds = dict.fromkeys(_KIND_NAMES.get(e.facts.kind, "another check") for e in results)
        return f"only {' and '.join(kinds)} ran on this tree, and not the project's tests"
    return "no check has run on exactly this tree"


def is_build_or_lint(result: CheckResult) -> bool:
    return result.facts.kind in ("build", "lint")


def quoted_name(result: CheckResult) -> str:
    return f"`{one_line(result.check, 60)}`"


def redact_facts(facts: CheckFacts, redact: Callable[[str], str]) -> CheckFacts:
    texts = {name: redact(getattr(facts, name)) for name in ("summary", "error", "caveat")}
    return replace(facts, **texts)
