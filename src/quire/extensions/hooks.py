"""The declarations of hooks, and loading them from `hooks.yaml` files."""

import os
import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from quire.core.errors import UsageError, error_sentence
from quire.core.schema import SchemaError, coerce, convert_strictly, fit_to_schema, schema_of
from quire.extensions.resources import ResourceFolders
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.schema import Section
from quire.storage.documents import MAX_BYTES, check_version, parse_document
from quire.workspace.files import real_path

FORMAT_VERSION = 1

HookEvent = Literal["before_tool", "after_tool", "turn_start", "turn_end", "on_compaction"]
Severity = Literal["info", "advisory", "warn", "hard-block"]
Message = Annotated[str, Meta(max_length=2_000)]

_INTERPRETER = re.compile(r"(ba|da|z|k|t?c)?sh|python[\d.]*|node|perl|ruby|julia|Rscript")
_REQUIRED_KEY = {
    "command": "argv",
    "prompt": "message",
    "effect": "effect",
    **dict.fromkeys(("inject_reminder", "annotate_tool_result", "request_continuation"), "message"),
    "block_tool": "reason",
    "protect_path": "path",
    "require_tool": "tool_name",
}
_REQUIRED_EVENT = {
    "annotate_tool_result": "after_tool",
    "request_continuation": "turn_end",
    "block_tool": "before_tool",
}


class HookEffect(Section, frozen=True):
    """A built-in action, which a hook of the kind `effect` has in place of a command."""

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
    """One hook: when it fires, for which tools, and the command, message or effect that it has."""

    id: str
    on: HookEvent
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
    def command(self) -> list[str]:
        """The command's arguments as text, with a leading `~/` expanded."""
        return [re.sub(r"\A~(?=/)", lambda _: str(Path.home()), str(word)) for word in self.argv]

    def find_script(self, root: Path) -> Path | None:
        """Return the file of the project's that it runs, by itself or through an interpreter."""
        program, *rest = self.command or [""]
        if _INTERPRETER.fullmatch(Path(program).name):
            named = [word for word in rest if not word.startswith("-")][:1]
        else:
            named = [program] if "/" in program else []
        found = (real_path(root / self.cwd / name) for name in named)
        return next((p for p in found if p.is_relative_to(root) and os.path.isfile(p)), None)  # noqa: PTH113

    def check_tool_names(self, known: Collection[str]) -> str | None:
        """Return a warning if one of the hook's tools looks like a misspelling of a known one."""
        for name in (name for name in self.tools if name not in known):
            for near in get_close_matches(name, known, n=1, cutoff=0.75):
                return f"The hook `{self.id}` names the tool `{name}`. Did you mean `{near}`?"
        return None


def load_hooks(folders: ResourceFolders) -> list[Hook]:
    """Load the enabled hooks. A later file's hook replaces an earlier one with the same id."""
    found: dict[str, Hook] = {}
    for source in folders.hook_files():
        if source.untrusted_reason:
            folders.warn(f"{source.path} is not used. {source.untrusted_reason}")
            continue
        try:
            found |= {hook.id: hook for hook in _read_hook_file(source.path, folders)}
        except (UsageError, OSError) as error:
            folders.warn(f"Skipped some hooks. {error_sentence(error)}")
    return [hook for hook in found.values() if hook.enabled]


def _read_hook_file(path: Path, folders: ResourceFolders) -> Iterator[Hook]:
    with path.open("rb") as file:
        listed = parse_document(file.read(MAX_BYTES + 1), path) or []
    if isinstance(listed, dict):
        check_version(listed, path, FORMAT_VERSION)
        listed = next((value for key, value in listed.items() if key.lower() == "hooks"), listed)
    if not isinstance(listed, list):
        raise UsageError(f"{path} must be a list of hooks, each starting with `- id:`.")
    for number, given in enumerate(listed, start=1):
        try:
            yield _parse_hook(given, folders.root, folders.hook_budget_ms)
        except SchemaError as error:
            name = given.get("id", number) if isinstance(given, dict) else number
            folders.warn(f"Skipped the hook `{name}` of {path}: {error}")


def _parse_hook(given: Any, root: Path, budget_ms: int) -> Hook:
    values = fit_to_schema(given, schema_of(Hook), convert=False)
    if isinstance(values, dict) and "tools" in values:
        values["tools"] = [str(name).lower() for name in coerce(values["tools"], "array")]
    if isinstance(values, dict):
        values.setdefault("timeoutMs", budget_ms)
    hook: Hook = convert_strictly(values, Hook)
    parts: tuple[Hook | HookEffect | None, ...] = hook, hook.effect
    for part in filter(None, parts):
        if (key := _REQUIRED_KEY.get(part.kind)) and not getattr(part, key):
            raise SchemaError(f"`kind: {part.kind}` needs `{key.replace('_n', 'N')}`.")
        if _REQUIRED_EVENT.get(part.kind, hook.on) != hook.on:
            raise SchemaError(f"`{part.kind}` goes only with `on: {_REQUIRED_EVENT[part.kind]}`.")
    if (folder := PurePosixPath(hook.cwd)).is_absolute() or ".." in folder.parts:
        raise SchemaError("`cwd` must be a folder within the project, relative to it.")
    script = None if hook.sandbox else hook.find_script(root)
    if script and not script.is_relative_to(root / PROJECT_FOLDER):
        raise SchemaError(
            f"With no sandbox, {script.name} must be in {PROJECT_FOLDER}, under trust."
        )
    return hook
