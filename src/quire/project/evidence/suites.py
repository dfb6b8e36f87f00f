"""The test suites that a project has: the one that it declares, or those that are discovered."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from quire.core.checks import CheckKind
from quire.core.records import Record
from quire.project.checks import discover_checks
from quire.project.evidence.presets import with_preset
from quire.project.evidence.runners import RunnerCall, find_runner
from quire.safety.invocations import parse_command_line
from quire.safety.routine import is_build_or_test, is_read_only
from quire.safety.shell import parse_script

TEST = "test"
_MAX_SUBFOLDERS = 50


class Declaration(Record, frozen=True):
    """A shell command that the project declares, and the folder that it runs in."""

    command: str
    folder: Path

    @property
    def builds(self) -> bool:
        """Whether a whole build is among its commands."""
        calls = (find_runner(each.texts) for each in parse_command_line(self.command).invocations)
        return any(c and c.kind == "build" and not with_preset(c, self.folder).rest for c in calls)


class ProjectSuite(Record, frozen=True):
    """A set of tests. `declared` is the project's own call of its runner, if it has given one."""

    name: str
    system: str
    folder: Path
    declared: RunnerCall | None = None


def words_of(command: str) -> list[str]:
    """Return the words of a shell command. One that needs a shell is given to `bash -c`."""
    parts = (script := parse_script(command)).parts
    if len(parts) == 1 and not (script.uncertainty or parts[0].assigns or parts[0].redirects):
        return [word.text for word in parts[0].words]
    return ["bash", "-c", command]


def kind_of_name(name: str) -> CheckKind:
    """Tell from the name that a project gives a command what sort of check it is."""
    words = set(re.split(r"[\W_]+", name.lower()))
    if words & {"build", "compile"}:
        return "build"
    if words & {"lint", "typecheck", "format", "fmt", "style"}:
        return "lint"
    is_test = name == "check" or any(re.fullmatch(r"\w*tests?|regress\w*", each) for each in words)
    return "test" if is_test else "other"


def project_suites(root: Path, declared: Mapping[str, Declaration]) -> list[ProjectSuite]:
    """Return the suites that must all pass. Those of subfolders count if the top has none."""
    if TEST in declared:
        return _declared_suites(TEST, declared[TEST])
    if found := list(_discovered(root, root)):
        return found
    if tests := [name for name in declared if kind_of_name(name) == "test"]:
        return [suite for name in tests for suite in _declared_suites(name, declared[name])]
    folders = sorted(each for each in root.glob("[!.]*") if each.is_dir() and not each.is_symlink())
    return [suite for folder in folders[:_MAX_SUBFOLDERS] for suite in _discovered(root, folder)]


def _discovered(root: Path, folder: Path) -> Iterator[ProjectSuite]:
    where = "" if folder == root else f" in {folder.name}"
    tests = (check for check in discover_checks(folder) if check.name == TEST)
    return (ProjectSuite(check.system + where, check.system, folder) for check in tests)


def _declared_suites(name: str, declaration: Declaration) -> list[ProjectSuite]:
    """Return a declared command's suite, with its runner if all else that it does is to build."""
    parts = [each for each in parse_command_line(declaration.command).invocations if not each.wraps]
    calls = [(each, find_runner(each.texts)) for each in parts]
    tests = [call for _, call in calls if call and call.kind == "test"]
    is_plain = all(call or is_build_or_test(each) or is_read_only(each) for each, call in calls)
    if is_plain and len(tests) == 1 and all(e.folder == "." and not e.part.assigns for e in parts):
        own = with_preset(tests[0], declaration.folder)
        return [ProjectSuite(name, own.system, declaration.folder, own)]
    return [ProjectSuite(name, "", declaration.folder)]
