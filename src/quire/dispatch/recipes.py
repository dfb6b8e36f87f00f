"""Recipes: Markdown files whose front matter bounds an agent and whose body is its persona."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.schema import SchemaError, convert_user_input
from quire.core.text import KB, did_you_mean, format_list
from quire.core.tool import ToolCapability
from quire.dispatch.claude_agents import FOLDER as CLAUDE_FOLDER
from quire.dispatch.claude_agents import ClaudeAgent, read_claude_agent
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import Count, Delegate, Positive, Section
from quire.storage.documents import read_front_matter

FORMAT_VERSION = 1
MAX_BYTES = 64 * KB
RESERVED = ("worker", "delegate", "auto")

ContractKind = Literal[
    "mutation-report",
    "verifier-report",
    "scout-report",
    "debugger-report",
    "research-report",
    "provenance-report",
    "context-handbook",
    "architect-plan",
    "artifact-report",
    "external-delegation",
    "judge-report",
]
Capability = Literal[
    "read-only", "artifact-write", "verification", "workspace-edit", "orchestration", "internal"
]
Source = Literal["built-in", "user", "project", "acp"]

LOCAL_READING_TOOLS = ("read", "grep", "find", "ls", "git", "context", "ledger", "code_nav")
"""The tools of a recipe that lists none, besides those that `_DEFAULT_TOOLS` adds."""
_DEFAULT_TOOLS: dict[Capability, tuple[str, ...]] = {
    "artifact-write": ("artifact",),
    "verification": ("verify",),
    "workspace-edit": ("write", "edit", "verify", "bash", "jobs", "artifact"),
}
_ALLOWED: dict[Capability, set[ToolCapability]] = {
    "read-only": {"read-only"},
    "artifact-write": {"read-only", "artifact-write"},
    "verification": {"read-only", "verification"},
    "workspace-edit": {"read-only", "artifact-write", "verification", "workspace-edit"},
}
"""The capabilities of the tools that each class may have, from the least class to the most."""
_REQUIRED_TOOLS: dict[Capability, list[tuple[str, ...]]] = {
    "artifact-write": [("artifact",)],
    "verification": [("verify",)],
    "workspace-edit": [("read",), ("write", "edit")],
}
_UNSUPPORTED_TOOLS = ("dispatch", "monitor", "steer", "tasks")
"""Tools of Clio Coder's workers that Quire's lack. A recipe may have them as optional."""


class AnyOf(Section, frozen=True):
    """Tools of which a recipe needs at least one."""

    any_of: list[str]


class RecipeTools(Section, frozen=True):
    """The `tools` of a recipe's front matter."""

    required: list[str | AnyOf] = []
    optional: list[str] = []


class RecipeBudget(Section, frozen=True):
    """A worker's calls. With `synthesis`, it may still answer once they are used."""

    tool_calls: Positive = 40
    read_reserve: Count | None = None
    synthesis: bool = True


class ResultContract(Section, frozen=True):
    """The form that a worker's answer must have. `path` is for an `architect-plan`."""

    kind: ContractKind = "artifact-report"
    path: str = f"{PROJECT_FOLDER}/artifacts/PLAN.md"


class _FrontMatter(Section, frozen=True):
    description: Annotated[str, Meta(pattern=r"\S")]
    version: Positive = FORMAT_VERSION
    name: str = ""
    tags: list[str] = []
    tools: RecipeTools | None = None
    skills: list[str] = []
    audience: Literal["custom", "base", "shadow", "internal"] = "custom"
    category: str = ""
    capability_class: Capability | None = None
    latency_class: Literal["fast", "balanced", "deep"] = "balanced"
    project_context_tier: Literal["none", "bounded"] = "bounded"
    budget: RecipeBudget = RecipeBudget()
    result_contract: ResultContract = ResultContract()
    product: Literal["orientation"] | None = None


class Recipe(Record, frozen=True, omit_defaults=False):
    """An agent that a worker can be, with every default filled in."""

    id: str
    source: Source
    description: str
    audience: str
    capability_class: Capability
    tools: tuple[str, ...]
    budget: RecipeBudget
    result_contract: ResultContract
    persona: str
    reads_handbook: bool = True

    @property
    def is_for_users(self) -> bool:
        return self.audience in ("custom", "base")


class Recipes:
    """The agents of a project: built-in, the user's, the project's, delegates and Claude Code's.

    A user's file may replace a base built-in, and a project's may replace none. A file is read only
    when its agent is asked for, and `warn` is told of each that is skipped.
    """

    def __init__(
        self,
        paths: Paths,
        root: Path,
        tools: Mapping[str, ToolCapability],
        warn: Callable[[str], None],
        delegates: Sequence[Delegate] = (),
    ) -> None:
        self._root = root
        self._tools = tools
        self._delegates = {each.id.lower(): each for each in delegates}
        self._files: dict[str, list[tuple[Source, Path]]] = {}
        for source, path in _files(paths, root):
            self._files.setdefault(path.stem.lower(), []).append((source, path))
        self._warn = warn
        self._find = cache(self._read)

    @property
    def all(self) -> list[Recipe]:
        return list(filter(None, map(self._find, self._names)))

    def get(self, name: str) -> Recipe:
        if recipe := self._find(wanted := name.strip().lower()):
            return recipe
        advice = (
            "Its file is not valid." if wanted in self._files else did_you_mean(name, self._names)
        )
        raise UsageError(f"There is no agent `{name}`. {advice}")

    def reading_tools(self, recipe: Recipe) -> tuple[str, ...]:
        """Return those of a recipe's tools that change nothing."""
        return tuple(name for name in recipe.tools if self._tools[name] == "read-only")

    def checking_tools(self, recipe: Recipe) -> tuple[str, ...]:
        """Return those of a recipe's tools that only read, or run the project's checks."""
        return tuple(name for name in recipe.tools if self._tools[name] in _ALLOWED["verification"])

    @property
    def _names(self) -> list[str]:
        return list({**self._files, **self._delegates, **self._claude_agents})

    @cached_property
    def _claude_agents(self) -> dict[str, tuple[Source, ClaudeAgent]]:
        """Claude Code's agents by name. One whose name is taken gets a prefix."""
        taken = {*self._files, *self._delegates, *RESERVED}
        homes: dict[Path, Source] = {Path.home(): "user"}
        homes.setdefault(self._root, "project")
        found = {}
        for home, source in homes.items():
            for path in filter(Path.is_file, sorted((home / CLAUDE_FOLDER).rglob("*.[mM][dD]"))):
                try:
                    if agent := read_claude_agent(path, MAX_BYTES):
                        name = f"claude-{agent.name}" if agent.name in taken else agent.name
                        found[name] = source, agent
                except UsageError as error:
                    self._warn(f"Skipped a recipe. {error}")
        return found

    def _read_claude_agent(self, name: str) -> Recipe | None:
        if name not in self._claude_agents:
            return None
        source, agent = self._claude_agents[name]
        if agent.limited:
            self._warn(
                f"The agent `{name}` does without {format_list(agent.limited, 3)}, because a "
                "recipe cannot have only a part of a tool."
            )
        front = convert_user_input(agent.front_matter, _FrontMatter)
        return _build_recipe(front, name, source, agent.persona, self._tools)

    def _read(self, name: str) -> Recipe | None:
        if name not in self._files and name not in self._delegates:
            return self._read_claude_agent(name)
        found = None
        if (delegate := self._delegates.get(name)) and name not in (*self._files, *RESERVED):
            return _delegate_recipe(delegate)
        if delegate:
            self._warn(f"The delegate `{name}` is hidden by an agent of that name. Rename it.")
        for source, path in self._files.get(name, ()):
            is_built_in = self._files[name][0][0] == "built-in" != source
            is_fixed = is_built_in and (source == "project" or not (found and found.is_for_users))
            try:
                if name in RESERVED or is_fixed:
                    raise UsageError(f"{path} cannot have the name `{name}`. Rename it.")
                found = None  # the recipe that an invalid one replaces may allow more
                found = read_recipe(path, source, self._tools)
            except UsageError as error:
                self._warn(f"Skipped a recipe. {error}")
        return found


def read_recipe(path: Path, source: Source, tools: Mapping[str, ToolCapability]) -> Recipe:
    """Read a recipe that may list these tools, or raise `UsageError`."""
    values, persona = read_front_matter(path, "a persona", newest=FORMAT_VERSION, most=MAX_BYTES)
    for key in (key for key in values if key.lower() == "tools" and isinstance(values[key], list)):
        values[key] = {"required": values[key]}
    try:
        front = convert_user_input(values, _FrontMatter)
        return _build_recipe(front, path.stem.lower(), source, persona, tools)
    except SchemaError as error:
        raise UsageError(f"{path}: {error}") from None


def _delegate_recipe(agent: Delegate) -> Recipe:
    """Return a delegate's recipe. Its tools are its own, so it counts as a coder."""
    return Recipe(
        id=agent.id.lower(),
        source="acp",
        description=f"Another agent, run by `{agent.command}`.",
        audience="custom",
        capability_class="workspace-edit",
        tools=_DEFAULT_TOOLS["workspace-edit"],
        budget=RecipeBudget(),
        result_contract=ResultContract("external-delegation"),
        persona="",
        reads_handbook=agent.project_context == "bounded",
    )


def _files(paths: Paths, root: Path) -> Iterator[tuple[Source, Path]]:
    folders: dict[Source, Path] = {
        "built-in": Path(__file__).with_name("agents"),
        "user": paths.config / "agents",
        "project": root / PROJECT_FOLDER / "agents",
    }
    for source, folder in folders.items():
        yield from ((source, path) for path in sorted(folder.glob("*.[mM][dD]")) if path.is_file())


def _build_recipe(
    front: _FrontMatter,
    name: str,
    source: Source,
    persona: str,
    known: Mapping[str, ToolCapability],
) -> Recipe:
    """Fill in a recipe's defaults, or raise `SchemaError`.

    Without a class, it gets the least that its tools need. Without tools, it gets its class's.
    """
    capability = front.capability_class
    if front.tools:
        tools = _listed_tools(front.tools, known)
        needed = {known[name] for name in tools}
        capability = capability or next(c for c, allowed in _ALLOWED.items() if needed <= allowed)
    else:
        capability = capability or "read-only"
        tools = (*LOCAL_READING_TOOLS, *_DEFAULT_TOOLS.get(capability, ()))
    allowed = _ALLOWED.get(capability, _ALLOWED["workspace-edit"])
    if beyond := [name for name in tools if known[name] not in allowed]:
        raise SchemaError(f"The class {capability} cannot have `{min(beyond)}`. Change one.")
    for choices in _REQUIRED_TOOLS.get(capability, []) if front.capability_class else ():
        if set(choices).isdisjoint(tools):
            raise SchemaError(f"The class {capability} needs `{choices[0]}`. Add it to `tools`.")
    budget = front.budget
    if budget.read_reserve is None:
        budget = replace(budget, read_reserve=budget.tool_calls // 8)
    elif budget.read_reserve >= budget.tool_calls:
        raise SchemaError("`budget.readReserve` must be below `budget.toolCalls`.")
    if front.skills and "context" in tools:
        persona += f"\n\nFirst load these skills, with `context`: {', '.join(front.skills)}."
    return Recipe(
        id=name,
        source=source,
        description=" ".join(front.description.split()),
        audience=front.audience if source == "built-in" else "custom",
        capability_class=capability,
        tools=tools,
        budget=budget,
        result_contract=front.result_contract,
        persona=persona,
        reads_handbook=front.project_context_tier != "none",
    )


def _listed_tools(
    tools: RecipeTools, capabilities: Mapping[str, ToolCapability]
) -> tuple[str, ...]:
    """Return the tools that a recipe lists, in any letter case, under their own names."""
    known = {name.lower(): name for name, each in capabilities.items() if each != "orchestration"}
    needs = [[each] if isinstance(each, str) else each.any_of for each in tools.required]
    named = [name.strip().lower() for choices in (*needs, tools.optional) for name in choices]
    lacking = [
        need[0] for need in needs if need and all(n.lower() in _UNSUPPORTED_TOOLS for n in need)
    ]
    for name in (*lacking, *(name for name in named if name not in (*known, *_UNSUPPORTED_TOOLS))):
        raise SchemaError(f"A worker cannot have the tool `{name}`. {did_you_mean(name, known)}")
    return tuple(known[name] for name in dict.fromkeys(named) if name in known)
