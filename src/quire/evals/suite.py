"""Suite files: their schema, and the validation that is done before anything runs."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from msgspec import Meta, to_builtins

from quire.core.errors import UsageError
from quire.core.model import ThinkingLevel
from quire.core.records import Record, to_json
from quire.core.schema import SchemaError, convert_user_input
from quire.evals.metrics import Condition
from quire.settings.schema import Positive, Section
from quire.storage.documents import read_mapping

FORMAT_VERSION = 2
STARTER = Path(__file__).with_name("starter") / "suite.yaml"
MAX_ITEMS = 100_000

_ID = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_REQUIRED_KEYS = {
    "workspace": {"local": ["path"], "temp-copy": ["path"], "git": ["url"]},
    "runner": {
        "quire-run": ["prompt"],
        "clio-run": ["prompt"],
        "external-command": ["command", "commands"],
    },
}


class SuiteTarget(Section, frozen=True):
    """A target and model to evaluate. What is left out comes from the settings."""

    id: str | None = None
    model: str | None = None
    thinking: ThinkingLevel | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, (self.id, self.model, self.thinking))) or "default"


class Matrix(Section, frozen=True):
    """The targets that every task runs on, how often, and at what cost at most."""

    targets: Annotated[list[SuiteTarget], Meta(min_length=1)] = []
    repeats: Annotated[int, Meta(ge=1, le=MAX_ITEMS)] = 1
    max_cost_usd: Annotated[float, Meta(gt=0)] | None = None


class TaskWorkspace(Section, frozen=True):
    """The source of the files that a task starts with."""

    kind: Literal["local", "temp-copy", "git"]
    path: str = ""
    url: str = ""
    commit: str = ""
    checkout: str = ""
    excludes: list[str] = []
    setup: list[str] = []


class TaskRunner(Section, frozen=True):
    """The agent run or the command that performs a task."""

    kind: Literal["quire-run", "clio-run", "external-command", "context-index", "context-init"]
    prompt: str = ""
    agent: str | None = None
    command: str = ""
    commands: list[str] = []
    args: list[str] = []
    env: dict[str, str] = {}
    timeout_ms: Positive | None = None

    @property
    def is_agent(self) -> bool:
        return self.kind.endswith("-run")


class TaskVerifier(Section, frozen=True):
    """The checks of a task. A failure of `measure` marks it unsolved but does not fail it."""

    measure: list[str] = []
    commands: list[str] = []
    forbid_paths: list[str] = []
    assertions: list[Condition] = []

    @property
    def every_command(self) -> list[str]:
        return [*self.measure, *self.commands]


class _MetricsSection(Section, frozen=True):
    """A task's `metrics` key. It has no effect, since every metric is collected."""

    collect: list[str] = []


class TaskAnswer(Section, frozen=True):
    """The commit that solved a task, whose tests judge it, and the places that give it away.

    `tests` has patterns for the tests that their names do not show.
    """

    commit: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{7,40}$")]
    hide: list[str] = []
    tests: list[str] = []


class SuiteTask(Section, frozen=True):
    """One task of a suite. The commands of its `solution` make a reference fix."""

    id: str
    workspace: TaskWorkspace
    runner: TaskRunner
    timeout_ms: Positive = 600_000
    tags: list[str] = []
    verify: TaskVerifier = TaskVerifier()
    solution: list[str] = []
    metrics: _MetricsSection = _MetricsSection()
    answer: TaskAnswer | None = None


class Thresholds(Section, frozen=True):
    """The conditions under which a whole eval fails."""

    fail: list[Condition] = []


class _SuiteInfo(Section, frozen=True):
    id: str
    title: str = ""
    visibility: str = ""
    description: str = ""
    provenance: Any = None


class _SuiteFile(Section, frozen=True):
    version: Literal[2]
    suite: _SuiteInfo
    tasks: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    matrix: Matrix = Matrix()
    thresholds: Thresholds = Thresholds()


class _V1Task(Section, frozen=True):
    id: str
    prompt: str
    cwd: str = "."
    setup: list[str] = []
    verifier: list[str] = []
    timeout_ms: Positive = 600_000
    tags: list[str] = []


class _V1File(Section, frozen=True):
    tasks: Annotated[list[_V1Task], Meta(min_length=1)]
    version: Literal[1] = 1


class Suite(Record, frozen=True):
    """A set of tasks, with paths relative to `folder`. A trial is Quire's own, and never `last`."""

    id: str
    folder: Path
    tasks: list[SuiteTask]
    matrix: Matrix = Matrix()
    thresholds: Thresholds = Thresholds()
    is_trial: bool = False

    @property
    def hash(self) -> str:
        """A digest of the tasks. It omits an absent `answer`, so stored results still match."""
        tasks = [{k: v for k, v in to_builtins(t).items() if v is not None} for t in self.tasks]
        return hashlib.sha256(to_json(tasks)).hexdigest()


def read_suite(name: str) -> Suite:
    path = STARTER if name == "starter" and not Path(name).is_file() else Path(name).absolute()
    try:
        file = convert_user_input(read_mapping(path, newest=FORMAT_VERSION), _SuiteFile)
        tasks = [_parse_task(given, number) for number, given in enumerate(file.tasks, start=1)]
        return _validate_suite(
            Suite(file.suite.id, path.parent, tasks, file.matrix, file.thresholds)
        )
    except SchemaError as error:
        raise UsageError(f"{path}: {error}") from None


def read_task_file(path: Path) -> Suite:
    """Read the tasks of version 1. Each runs on a copy of its folder."""
    try:
        tasks = [
            SuiteTask(
                id=old.id,
                workspace=TaskWorkspace("temp-copy", old.cwd, setup=old.setup),
                runner=TaskRunner("quire-run", old.prompt),
                timeout_ms=old.timeout_ms,
                tags=old.tags,
                verify=TaskVerifier(commands=old.verifier),
            )
            for old in convert_user_input(read_mapping(path, newest=None), _V1File).tasks
        ]
        return _validate_suite(Suite(path.stem, path.absolute().parent, tasks))
    except SchemaError as error:
        raise UsageError(f"{path}: {error}") from None


def read_thresholds(path: Path) -> Thresholds:
    """Read thresholds from a file of their own or from a suite."""
    values = read_mapping(path, newest=None)
    try:
        inner = (value for key, value in values.items() if key.lower() == "thresholds")
        found = convert_user_input(next(inner, values), Thresholds)
        _validate_conditions(found.fail, "fail")
    except SchemaError as error:
        raise UsageError(f"{path}: {error}") from None
    if not found.fail:
        raise UsageError(f"{path} has no condition under `fail`.")
    return found


def _parse_task(given: dict[str, Any], number: int) -> SuiteTask:
    try:
        return convert_user_input(given, SuiteTask)
    except SchemaError as error:
        raise SchemaError(f"task `{given.get('id', number)}`: {error}") from None


def _validate_suite(suite: Suite) -> Suite:
    seen: set[str] = set()
    for task in suite.tasks:
        try:
            if not _ID.fullmatch(task.id) or task.id.lower() in seen:
                raise SchemaError("`id` must be unique, and of letters, digits and `._-`.")
            seen.add(task.id.lower())
            _validate_conditions(task.verify.assertions, "verify.assertions", within_item=True)
            for fault in (*_task_faults(task, suite.folder), *_answer_faults(task, suite.folder)):
                raise SchemaError(fault)
        except SchemaError as error:
            raise SchemaError(f"task `{task.id}`: {error}") from None
    _validate_conditions(suite.thresholds.fail, "thresholds.fail")
    if len(set(suite.matrix.targets)) < len(suite.matrix.targets):
        raise SchemaError("`matrix.targets` has one twice. `repeats` runs it again.")
    return suite


def _validate_conditions(
    conditions: list[Condition], where: str, *, within_item: bool = False
) -> None:
    for at, condition in enumerate(conditions):
        condition.validate(f"{where}[{at}]")
        if within_item and condition.metric.startswith("summary."):
            raise SchemaError(f"`{where}[{at}]`: {condition.metric} is only for thresholds.")


def _task_faults(task: SuiteTask, folder: Path) -> Iterator[str]:
    for key, needs in _REQUIRED_KEYS.items():
        part = getattr(task, key)
        wanted = needs.get(part.kind, ())
        if wanted and not any("".join(getattr(part, name)).strip() for name in wanted):
            yield f"`{key}.{wanted[0]}` is needed with the kind {part.kind}."
    workspace = task.workspace
    runner = task.runner
    commands = {"command": runner.command or runner.commands}
    unused = {"args": runner.args} if runner.kind == "external-command" else commands
    unused |= {} if runner.is_agent else {"prompt": runner.prompt, "agent": runner.agent or ""}
    for key in (key for key, value in unused.items() if value):
        yield f"`runner.{key}` does not go with the kind {runner.kind}."
    if workspace.kind != "git" and not (folder / workspace.path).is_dir():
        yield f"`workspace.path`: {folder / workspace.path} is not a folder."
    if workspace.commit and workspace.checkout:
        yield "`workspace.commit` and `workspace.checkout` do not go together."
    literal = {
        "workspace.excludes": workspace.excludes,
        "verify.forbidPaths": task.verify.forbid_paths,
    }
    for key, names in literal.items():
        for path in map(PurePosixPath, names):
            if path.is_absolute() or ".." in path.parts or "*" in str(path) or not path.parts:
                yield f"`{key}` takes plain paths within the workspace, and not `{path}`."
    if "\\u0000" in to_json(task).decode().replace("\\\\", ""):
        yield "one of its values has a NUL character."


def _answer_faults(task: SuiteTask, folder: Path) -> Iterator[str]:
    workspace = task.workspace
    if task.answer and not (workspace.kind == "git" and workspace.commit):
        yield "`answer` needs a workspace of the kind git, with a `commit`."
    if task.answer and not os.path.isdir(folder / workspace.url):  # noqa: PTH112
        yield f"`workspace.url`: {workspace.url} is not a folder, which `answer` needs."
