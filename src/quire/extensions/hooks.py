"""Hooks, as they are declared."""

import os
import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from quire.core.errors import UsageError, sentence_for
from quire.core.schema import MisfitError, converted, fit, schema_of, validated
from quire.extensions.places import ResourceFolders
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.schema import Section
from quire.storage.documents import MAX_BYTES, parse_document, refuse_newer
from quire.workspace.files import real

FORMAT_VERSION = 1

Moment = Literal["before_tool", "after_tool", "turn_start", "turn_end", "on_compaction"]
Severity = Literal["info", "advisory", "warn", "hard-block"]
Message = Annotated[str, Meta(max_length=2_000)]

_INTERPRETER = re.compile(r"(ba|da|z|k|t?c)?sh|python[\d.]*|node|perl|ruby|julia|Rscript")
_NEEDS = {
    "command": "argv",
    "prompt": "message",
    "effect": "effect",
    **dict.fromkeys(("inject_reminder", "annotate_tool_result", "request_continuation"), "message"),
    "block_tool": "reason",
    "protect_path": "path",
    "require_tool": "tool_name",
}
_MOMENTS = {
    "annotate_tool_result": "after_tool",
    "request_continuation": "turn_end",
    "block_tool": "before_tool",
}


class HookEffect(Section, frozen=True):
    kind: Literal[
        "inject_reminder",
        "annotate_tool_result",
        "request_continuation",
        "block_tool",
        "protect_path",
        "require_tool",
        "lock_tools",
    ]
    message: Message = ""
    reason: Message = ""
    severity: Severity = "info"
    path: str = ""
    tool_name: str = ""


class Hook(Section, frozen=True):
    id: str
    on: Moment
    kind: Literal["command", "prompt", "effect"]
    enabled: bool = True
    tools: tuple[str, ...] = ()
    argv: tuple[str | int, ...] = ()
    cwd: str = "."
    timeout_ms: Annotated[int, Meta(ge=100, le=600_000)] = 2_000
    sandbox: bool = True
    shown_as: Literal["annotate", "reminder"] = field(default="annotate", name="as")
    message: Message = ""
    severity: Severity = "info"
    effect: HookEffect | None = None

    @property
    def words(self) -> list[str]:
        return [re.sub(r"\A~(?=/)", lambda _: str(Path.home()), str(word)) for word in self.argv]

    def script(self, root: Path) -> Path | None:
        """Return the file of the project's that it runs, by itself or through an interpreter."""
        program, *rest = self.words or [""]
        given = [word for word in rest if not word.startswith("-")][:1]
        named = (
            given
            if _INTERPRETER.fullmatch(Path(program).name)
            else ([program] if "/" in program else [])
        )
        found = (real(root / self.cwd / name) for name in named)
        return next((p for p in found if p.is_relative_to(root) and os.path.isfile(p)), None)  # noqa: PTH113

    def slip_in_tools(self, known: Collection[str]) -> str | None:
        for name in (name for name in self.tools if name not in known):
            for near in get_close_matches(name, known, n=1, cutoff=0.75):
                return f"The hook `{self.id}` names the tool `{name}`. Did you mean `{near}`?"
        return None


def load_hooks(places: ResourceFolders) -> list[Hook]:
    """A later file's hook takes the place of an earlier one with its id."""
    found: dict[str, Hook] = {}
    for place in places.hook_files():
        if place.distrust:
            places.warn(f"{place.path} is not used. {place.distrust}")
            continue
        try:
            found |= {hook.id: hook for hook in _hooks_in(place.path, places)}
        except (UsageError, OSError) as error:
            why = sentence_for(error)
            places.warn(f"Skipped some hooks. {why}")
    return [hook for hook in found.values() if hook.enabled]


def _hooks_in(path: Path, places: ResourceFolders) -> Iterator[Hook]:
    with path.open("rb") as file:
        listed = parse_document(file.read(MAX_BYTES + 1), path) or []
    if isinstance(listed, dict):
        refuse_newer(listed, path, FORMAT_VERSION)
        listed = next((value for key, value in listed.items() if key.lower() == "hooks"), listed)
    if not isinstance(listed, list):
        raise UsageError(f"{path} must be a list of hooks, each starting with `- id:`.")
    for number, given in enumerate(listed, start=1):
        try:
            yield _hook(given, places.root)
        except MisfitError as error:
            name = given.get("id", number) if isinstance(given, dict) else number
            places.warn(f"Skipped the hook `{name}` of {path}: {error}")


def _hook(given: Any, root: Path) -> Hook:
    values = fit(given, schema_of(Hook), convert=False)
    if isinstance(values, dict) and "tools" in values:
        values["tools"] = [str(name).lower() for name in converted(values["tools"], "array")]
    hook: Hook = validated(values, Hook)
    parts: tuple[Hook | HookEffect | None, ...] = hook, hook.effect
    for part in filter(None, parts):
        if (key := _NEEDS.get(part.kind)) and not getattr(part, key):
            raise MisfitError(f"`kind: {part.kind}` needs `{key.replace('_n', 'N')}`.")
        if _MOMENTS.get(part.kind, hook.on) != hook.on:
            raise MisfitError(f"`{part.kind}` goes only with `on: {_MOMENTS[part.kind]}`.")
    if (folder := PurePosixPath(hook.cwd)).is_absolute() or ".." in folder.parts:
        raise MisfitError("`cwd` must be a folder within the project, relative to it.")
    script = None if hook.sandbox else hook.script(root)
    if script and not script.is_relative_to(root / PROJECT_FOLDER):
        raise MisfitError(
            f"With no sandbox, {script.name} must be in {PROJECT_FOLDER}, under trust."
        )
    return hook
