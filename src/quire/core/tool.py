"""The tool type: a typed function with a docstring and a declaration of its effects."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol, get_type_hints

import msgspec

from quire.core.checks import CheckFacts
from quire.core.effects import Effect, Unknown
from quire.core.messages import Block, Image
from quire.core.model import ToolSpec
from quire.core.process import Runner
from quire.core.records import Record, to_json
from quire.core.schema import (
    Schema,
    SchemaError,
    convert_strictly,
    fit_to_schema,
    plain_schema,
    schema_of_value,
    schemas_of,
)
from quire.core.text import KB, Span

OPTIONS = "options"
"""The one schema property that stands in for all of a tool's rare parameters."""


ToolCapability = Literal[
    "read-only", "artifact-write", "verification", "workspace-edit", "orchestration"
]
"""The least class of worker that may have a tool. None may have one for `orchestration`."""

ToolKind = Literal["read", "edit", "search", "execute", "fetch", "think", "other"]
"""What sort of work a tool does, by which an editor draws its calls."""


class ResultExtent(Record, frozen=True):
    """How much of a list a result holds, and the arguments that would get more.

    With `open_ended`, counting stopped early and `total` is only a lower bound. A page of a
    file has the `offset` of its first line, or is counted `from_end`. A part of one line has the
    `column` of its first byte.
    """

    unit: str
    shown: int
    total: int
    open_ended: bool = False
    next: str | None = None
    total_bytes: int | None = None
    offset: int | None = None
    from_end: bool = False
    column: int | None = None


class CheckEvidence(Record, frozen=True):
    """The result of a check that ran to its end. It vouches for the files that it `preserves`."""

    check: str
    passed: bool
    preserves: tuple[str, ...] = ()
    exit_code: int | None = None
    facts: CheckFacts = CheckFacts()
    started: int = 0
    """When it began, in nanoseconds, if it was only one part of its call."""
    is_followed: bool = False
    """Whether a later part of that call may have changed files."""


class ToolResult(Record, frozen=True):
    """What a tool did. The model reads `text` and `images`; `details` is for people.

    `hashes` gives, by resolved path, the content of each file that the model now knows.
    `is_truncated` text was bounded once already, and may pass the limit by its closing line.
    With `ends_turn`, the text is the turn's answer.
    """

    text: str
    is_error: bool = False
    images: tuple[Image, ...] = ()
    extent: ResultExtent | None = None
    hashes: Mapping[str, str] = {}
    details: Mapping[str, Any] = {}
    is_truncated: bool = False
    evidence: tuple[CheckEvidence, ...] = ()
    ends_turn: bool = False


class VisibleText(Record, frozen=True):
    """The text that the model can see, as it bears on one file.

    `outputs` are all results and notes, and `reads` those of them that read the file. `line_parts`
    are the reads by column, each with its column. `others` is what the user and the model wrote.
    `edits` are the old and the new text of each replacement that the model has made in the file.
    """

    outputs: list[str]
    reads: list[str]
    line_parts: list[tuple[int, str]]
    others: list[str]
    edits: list[tuple[str, str]]


class History(Protocol):
    """The conversation, including what has left the model's view."""

    def recall(self, ref: str) -> tuple[Block, ...]:
        """Return an evicted or summarised body, or raise `ToolError`."""

    def change_warning(self, ref: str) -> str:
        """Say which files behind such a body have changed since, or return nothing."""

    def find(self, path: str, query: str, most: int) -> list[str]:
        """Describe, a line each, what has left that touched a path and holds some words."""

    def lines_in_view(self, path: str) -> list[tuple[int, int]]:
        """Return the first and last line of each part of a file that the model can see."""

    def visible_text(self, path: str) -> VisibleText:
        """Return the text that the model can see, with what it has read of a file."""


class SecretFilter(Protocol):
    """The session's redactor, for a tool that stores text, cuts it or might overwrite a secret."""

    def __call__(self, text: str) -> str:
        """Return the text with a marker in place of each secret."""

    def spans(self, text: str) -> list[Span]:
        """Return where the secrets are."""

    def note_variables(self, variables: Mapping[str, str]) -> None:
        """Learn the secrets among the variables that another program is given."""


RunnerSource = Callable[[Sequence[str]], Awaitable[Runner | None]]
"""Gives a runner that cannot write the project, if this command may run there with no question."""


class ToolContext(Record, frozen=True):
    """What one call may use. `limit` is the number of bytes that the model will be shown.

    Unless the call only reads, its `runner` is confined as the gate decided for its `effects`.
    `hidden` tells whether a resolved path is a secret, whose content must not be in the result.
    `known` has the hash of each file that the model has read, and `show` shows a person output
    while the call runs.
    """

    root: Path
    blobs: Path
    runner: Runner
    limit: int
    vision: bool
    known: Mapping[str, str]
    history: History
    show: Callable[[str], object]
    hidden: Callable[[Path], bool]
    effects: Sequence[Effect]
    redact: SecretFilter
    read_only_runner: RunnerSource


@dataclass(frozen=True)
class Tool:
    """A function that a model may call. Make one with `tool`."""

    function: Callable[..., Any]
    effects: Callable[[Any], Sequence[Effect]]
    cap: Callable[[Any], int]
    keep: Literal["start", "ends"]
    preview: Callable[[Any, Path], str]
    companions: Sequence["Tool"]
    capability: ToolCapability
    kind: ToolKind

    @property
    def name(self) -> str:
        return self.function.__name__

    @cached_property
    def spec(self) -> ToolSpec:
        """What the prompt shows: the docstring's first paragraph and the common parameters."""
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        rare = {p.name for p in self._parameters if p.kind is keyword_only and p.default != p.empty}
        defaults = {p.name: schema_of_value(p.default) for p in self._parameters}
        every = self._schema["properties"]
        shown = {name: each or defaults[name] for name, each in every.items() if name not in rare}
        if rare:
            # Servers that enforce the schema would otherwise make the rare ones unreachable.
            shown[OPTIONS] = {"type": "object"}
        summary = " ".join(self._doc.split("\n\n")[0].split())
        return ToolSpec(self.name, summary, plain_schema(self._schema | {"properties": shown}))

    @cached_property
    def parameter_names(self) -> list[str]:
        return [parameter.name for parameter in self._parameters]

    @property
    def manual(self) -> str:
        """The whole docstring and every parameter."""
        return f"{self._doc}\n\nParameters: {to_json(self._schema['properties']).decode()}"

    def wants_manual(self, arguments: Mapping[str, Any]) -> bool:
        """Tell whether a call asks for help instead of work."""
        return "help" in self._flat(arguments) and "help" not in self._schema["properties"]

    def effects_of(self, args: Any) -> list[Effect]:
        effects = list(self.effects(args))
        if not all(isinstance(effect, Effect) for effect in effects):
            raise TypeError("effects must return a list of Reads, Writes and Runs")
        return effects

    def parse(self, arguments: Mapping[str, Any]) -> Any:
        """Return validated arguments, or raise `SchemaError`."""
        fitted = fit_to_schema(self._flat(arguments), self._schema, convert=True)
        try:
            return convert_strictly(fitted, self._arguments)
        except SchemaError:  # models write 0 for a count that they mean to leave out
            needed = self._schema.get("required", ())
            meant = {k: v for k, v in fitted.items() if k in needed or (type(v), v) != (int, 0)}
            return convert_strictly(meant, self._arguments)

    async def __call__(self, args: Any, context: ToolContext) -> ToolResult:
        values = msgspec.structs.asdict(args)
        values |= {name: context for name, hint in self._hints.items() if hint is ToolContext}
        if self._is_async:
            value = await self.function(**values)
        else:
            value = await asyncio.to_thread(self.function, **values)
        if isinstance(value, ToolResult):
            return value
        return ToolResult(value if isinstance(value, str) else to_json(value).decode())

    def _flat(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        flat = dict(arguments)
        if OPTIONS in flat and OPTIONS not in self._schema["properties"]:
            options = fit_to_schema(flat.pop(OPTIONS) or {}, {"type": "object"}, convert=True)
            flat |= options if isinstance(options, dict) else {"help": True}
        return flat

    @property
    def _doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    @cached_property
    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(self.function, include_extras=True)

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        every = inspect.signature(self.function).parameters.values()
        return [p for p in every if self._hints.get(p.name) is not ToolContext]

    @cached_property
    def _arguments(self) -> type[msgspec.Struct]:
        fields = [(p.name, self._hints.get(p.name, Any), _default_of(p)) for p in self._parameters]
        return msgspec.defstruct(self.name, fields, kw_only=True)

    @cached_property
    def _schema(self) -> Schema:
        """The schema of the arguments, made without their type, which only a call needs."""
        kinds = [self._hints.get(name, Any) for name in self.parameter_names]
        required = [each.name for each in self._parameters if each.default is each.empty]
        properties = dict(zip(self.parameter_names, schemas_of(kinds), strict=True))
        needed = {"required": required} if required else {}
        return {"type": "object", **needed, "properties": properties}


def _default_of(parameter: inspect.Parameter) -> Any:
    """Return a parameter's default for a struct. Each call gets its own copy of a list."""
    if (default := parameter.default) is parameter.empty:
        return msgspec.NODEFAULT
    is_mutable = isinstance(default, list | dict | set)
    return msgspec.field(default_factory=default.copy if is_mutable else lambda: default)


def tool(
    *,
    effects: Callable[[Any], Sequence[Effect]] = lambda _: [Unknown()],
    cap: int | Callable[[Any], int] = 16 * KB,
    keep: Literal["start", "ends"] = "start",
    preview: Callable[[Any, Path], str] = lambda _args, _root: "",
    companions: Sequence[Tool] = (),
    capability: ToolCapability = "workspace-edit",
    kind: ToolKind = "other",
) -> Callable[[Callable[..., Any]], Tool]:
    """Turn a typed function, plain or async, into a tool.

    `effects` receives the validated arguments as attributes. A tool that declares none might
    do anything, so each of its calls needs approval. The model is shown at most `cap` bytes
    of the output: its start, or both ends. Optional keyword-only parameters count as rare:
    they stay out of the prompt and are described on request. A parameter annotated
    `ToolContext` is filled in by Quire. `preview` gives, from the arguments and the project's
    folder, the diff that a person is shown when asked to approve the call. `companions`
    are tools that the prompt leaves out, and that may be called wherever this one may.
    `capability` is the least class of worker whose recipe may list the tool, and `kind` tells an
    editor how to draw its calls.
    """
    cap_for = cap if callable(cap) else lambda _: cap
    return lambda function: Tool(
        function, effects, cap_for, keep, preview, tuple(companions), capability, kind
    )
