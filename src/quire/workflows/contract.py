"""Fleet contracts: Markdown files whose front matter has steps and whose body is their task."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record, to_json
from quire.core.schema import (
    SchemaError,
    convert_strictly,
    convert_user_input,
    fit_to_schema,
    schema_of,
)
from quire.core.text import did_you_mean, format_list, one_line
from quire.dispatch.plan import Plan, PlanStep
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.schema import Positive, Section
from quire.storage.documents import read_front_matter

NEWEST_VERSION = 4
MAX_WRITES = 32
FOLDER = f"{PROJECT_FOLDER}/fleets"

_VARIABLE = re.compile(r"\{\{\s*([A-Za-z_][\w-]*)\s*\}\}", re.ASCII)
_KEYS = {
    "agent": (("agent", "scope"), ("writes", "node")),
    "code": (("command", "scope"), ("writes", "node", "commitFrom", "allowEmpty")),
    "loop": (("maxAttempts", "check", "repair"), ()),
}
"""What each kind needs, and what else it may have."""
_FIRST_VERSION = {"command": 2, "maxAttempts": 3, "commitFrom": 3, "writes": 4}
"""The version that brought each key."""
_schema = cache(schema_of)


class StepWork(Section, frozen=True):
    """What a step, or the check or the repair of a loop, does."""

    kind: Literal["agent", "code", "loop"] = "agent"
    agent: str = ""
    command: str = ""
    scope: Literal["readonly", "workspace"] = "readonly"
    writes: tuple[str, ...] = ()
    node: str | None = None


class DeclaredStep(StepWork, frozen=True, kw_only=True):
    """A step as the contract's file declares it."""

    id: str
    dependencies: tuple[str, ...]
    commit_from: tuple[str, ...] = ()
    allow_empty: bool = False
    max_attempts: Annotated[int, Meta(ge=1, le=5)] = 1
    check: StepWork = StepWork()
    repair: StepWork = StepWork()

    @property
    def work_by_prefix(self) -> dict[str, StepWork]:
        """Each piece of work in the step, by the prefix of its keys."""
        return {"check.": self.check, "repair.": self.repair} if self.kind == "loop" else {"": self}


class ContractHeader(Section, frozen=True):
    """A contract's front matter, with its steps as they were written."""

    version: Positive
    name: str
    steps: Annotated[list[Any], Meta(min_length=1)]
    max_workers: Positive
    on_failure: Literal["stop", "continue"]
    description: str = ""
    budget_usd: Annotated[float, Meta(gt=0)] | None = None


class WorkflowTask(PlanStep, frozen=True, kw_only=True):
    """A step of a contract's plan: a declared step, or one check or repair of a loop."""

    step: DeclaredStep
    work: StepWork
    part: Literal["step", "check", "repair"] = "step"
    number: int = 0
    """The round of the loop, from 1."""

    @property
    def is_first(self) -> bool:
        """Whether it waits for the step's dependencies, and not for the loop's last round."""
        return self.part != "repair" and self.number <= 1


class FleetContract(Record, frozen=True):
    """A valid contract. `tasks` has its steps in order, with each loop unrolled."""

    name: str
    path: Path
    header: ContractHeader
    steps: dict[str, DeclaredStep]
    tasks: dict[str, WorkflowTask]
    body: str

    @property
    def loops(self) -> list[str]:
        return [name for name, step in self.steps.items() if step.kind == "loop"]

    @property
    def has_boundaries(self) -> bool:
        return self.header.version >= _FIRST_VERSION["writes"]

    def task(self, values: Mapping[str, str]) -> str:
        """Return the body with its variables filled in. A value is never looked into."""
        if missing := list(
            dict.fromkeys(n for n in self.variables if not values.get(n, "").strip())
        ):
            flags = " ".join(f"--var {name}=…" for name in missing)
            raise UsageError(
                f"{self.path} needs values for {format_list(missing, 99)}. Add: {flags}"
            )
        return _VARIABLE.sub(lambda found: values[found[1]], self.body)

    @property
    def variables(self) -> list[str]:
        return _VARIABLE.findall(self.body)

    def compile(self, body: str) -> Plan[WorkflowTask]:
        """Return the plan for a body whose variables are filled in."""
        terms = self.header
        widest = max(Counter(task.wave for task in self.tasks.values()).values())
        return Plan(
            topology="fleet",
            steps=tuple(self.tasks.values()),
            # Logs of runs store this hash, so what goes into it must not change.
            digest=hashlib.sha256(to_json((terms.steps, terms.on_failure, body))).hexdigest(),
            width=min(terms.max_workers, widest),
        )

    def fault(self, step: str, text: object) -> UsageError:
        return _fault(self.path, step, text)


def ancestors(steps: Mapping[str, DeclaredStep], step: DeclaredStep) -> list[str]:
    """Return the ids of all the steps that one depends on, directly or not."""
    found: dict[str, None] = {}
    pending = list(step.dependencies)
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = None
            pending += steps[name].dependencies
    return list(found)


def is_within_writes(writes: Sequence[str], path: str) -> bool:
    """Tell whether a path is one of these files, or is in one of these folders."""
    return any(f"{path}/".startswith(each) if each[-1] == "/" else path == each for each in writes)


def contract_files(root: Path) -> dict[str, Path]:
    """Return the contracts by name. A project's replaces a shipped one of its name."""
    folders = Path(__file__).with_name("shipped"), root / FOLDER
    found = (path for folder in folders for path in sorted(folder.glob("*.[mM][dD]")))
    return {path.stem.lower(): path for path in found if path.stem.lower() != "readme"}


def find_contract(root: Path, name: str) -> FleetContract:
    files = contract_files(root)
    wanted = name.strip().lower().removesuffix(".md")
    if wanted not in files:
        raise UsageError(f"There is no fleet `{name}` in {FOLDER}. {did_you_mean(wanted, files)}")
    return read_contract(files[wanted])


def read_contract(path: Path) -> FleetContract:
    """Read a contract, or raise `UsageError` with the file, the step and the key."""
    values, body = read_front_matter(path, "the task", newest=NEWEST_VERSION)
    try:
        terms = convert_user_input(values, ContractHeader)
    except SchemaError as error:
        raise UsageError(f"{path}: {error}") from None
    steps: dict[str, DeclaredStep] = {}
    for number, given in enumerate(terms.steps, start=1):
        keys = {key.lower(): v for key, v in given.items()} if isinstance(given, dict) else {}
        try:
            step = _step(given, terms.version)
            if steps.setdefault(step.id, step) is not step:
                raise SchemaError("`id` is also that of an earlier step. Rename one.")
        except SchemaError as error:
            raise _fault(path, str(keys.get("id", f"number {number}")), error) from None
    return FleetContract(path.stem.lower(), path, terms, steps, _expand(path, steps), body)


def _fault(path: Path, step: str, text: object) -> UsageError:
    return UsageError(f"{path}: step `{one_line(step, 70)}`: {text}")


def _step(given: object, version: int) -> DeclaredStep:
    values = fit_to_schema(given, _schema(DeclaredStep), convert=False)
    if isinstance(values, dict) and "id" in values and "dependencies" not in values:
        raise SchemaError("`dependencies` is missing or empty. For none, write `dependencies: []`.")
    step: DeclaredStep = convert_strictly(values, DeclaredStep)
    if not re.fullmatch(r"\w[\w.-]{0,63}", step.id, re.ASCII):
        raise SchemaError("`id` must be up to 64 letters, digits, dots and dashes.")
    parts = {"": (step, values)} | {
        f"{key}.": (getattr(step, key), values[key]) for key in ("check", "repair") if key in values
    }
    for prefix, (work, keys) in parts.items():
        for fault in _faults(work, keys, prefix, version):
            raise SchemaError(f"`{prefix}{fault}")
    return step


def _faults(work: StepWork, keys: Mapping[str, object], prefix: str, version: int) -> Iterator[str]:
    """Yield what is wrong with a piece of work. Each fault starts with the name of a key."""
    if (prefix, work.kind) in (("check.", "loop"), ("repair.", "loop"), ("repair.", "code")):
        yield f"kind` cannot be `{work.kind}` there."
    needed, optional = _KEYS[work.kind]
    for key in keys:
        if key not in (*needed, *optional, "kind", "id", "dependencies"):
            yield f"{key}` does not go with `kind: {work.kind}`. Remove it, or set the kind."
        if version < _FIRST_VERSION.get(key, 1):
            yield f"{key}` needs `version: {_FIRST_VERSION[key]}` or later."
    yield from (f"{key}` is missing. Add it." for key in needed if key not in keys)
    if version >= _FIRST_VERSION["writes"] and bool(work.writes) != (work.scope == "workspace"):
        yield "writes` must list paths for `scope: workspace`, and be left out for `readonly`."
    if len(work.writes) > MAX_WRITES:
        yield f"writes` has over {MAX_WRITES} entries. Name their folders instead."
    for entry in work.writes:
        if re.search(r"[][*?\\]", entry) or {"", ".", ".."} & {*entry.removesuffix("/").split("/")}:
            yield f"writes` cannot have `{entry}`. Name a file or a `folder/` within the project."


def _expand(path: Path, steps: Mapping[str, DeclaredStep]) -> dict[str, WorkflowTask]:
    """Order the steps, unroll the loops and give each task its wave.

    A wave has at most one task with `writes`, so that it is known which task made a change.
    """
    tasks: dict[str, WorkflowTask] = {}
    last_task: dict[str, str] = {}
    waves_with_a_writer: set[int] = set()
    for step in _in_order(path, steps):
        after = tuple(last_task[name] for name in step.dependencies)
        for task in _unroll(step):
            if task.id in tasks:
                raise _fault(path, task.id, "`id` is one that a loop makes. Rename it.")
            wave = max((tasks[name].wave + 1 for name in after), default=0)
            if task.work.writes:
                wave = next(n for n in count(wave) if n not in waves_with_a_writer)
                waves_with_a_writer.add(wave)
            tasks[task.id] = replace(task, after=after, wave=wave)
            last_task[step.id] = task.id
            after = (task.id,)
        for name in step.commit_from:
            if name not in ancestors(steps, step) or steps[name].kind == "code":
                why = f"`commitFrom` has `{name}`. Name agent steps or loops that it depends on."
                raise _fault(path, step.id, why)
    return tasks


def _in_order(path: Path, steps: Mapping[str, DeclaredStep]) -> Iterator[DeclaredStep]:
    for step in steps.values():
        for name in (name for name in step.dependencies if name not in steps):
            why = f"`dependencies` has `{name}`, which is no step. {did_you_mean(name, steps)}"
            raise _fault(path, step.id, why)
    sorter = TopologicalSorter(dict.fromkeys(steps, ()))
    for step in steps.values():
        sorter.add(step.id, *step.dependencies)
    try:
        yield from map(steps.__getitem__, sorter.static_order())
    except CycleError as error:
        circle = error.args[1]
        why = f"`dependencies` go in a circle: {' → '.join(circle)}. Remove one."
        raise _fault(path, circle[0], why) from None


def _unroll(step: DeclaredStep) -> Iterator[WorkflowTask]:
    if step.kind != "loop":
        yield WorkflowTask(id=step.id, step=step, work=step)
        return
    for number in range(1, step.max_attempts + 1):
        task = partial(WorkflowTask, step=step, number=number)
        yield task(id=f"{step.id}.check.{number}", work=step.check, part="check")
        if number < step.max_attempts:
            yield task(id=f"{step.id}.repair.{number}", work=step.repair, part="repair")
