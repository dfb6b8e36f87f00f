"""The declarations of hooks, and loading them from `hooks.yaml` files."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, field
from msgspec.structs import replace

from quire.core.errors import UsageError, error_sentence
from quire.core.schema import SchemaError, coerce, convert_strictly, fit_to_schema, schema_of
from quire.extensions.resources import ResourceFolders
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.schema import Section
from quire.settings.trust import describe_lapse, was_trusted
from quire.storage.documents import MAX_BYTES, check_version, parse_document
from quire.workspace.files import real_path

FORMAT_VERSION = 1

HookEvent = Literal["before_tool", "after_tool", "turn_start", "turn_end", "on_compaction"]
Severity = Literal["info", "advisory", "warn", "hard-block"]
Message = Annotated[str, Meta(max_length=2_000)]

_GUARDING_EVENTS = ("turn_start", "before_tool")
_INTERPRETER = re.compile(r"(ba|da|z|k|t?c)?sh|python[\d.]*|node|perl|ruby|julia|Rscript")
_ADVISING_EFFECTS = ("inject_reminder", "annotate_tool_result", "request_continuation")
_REQUIRED_KEY = {
    "command": "argv",
    "prompt": "message",
    "effect": "effect",
    **dict.fromkeys(_ADVISING_EFFECTS, "message"),
    "block_tool": "reason",
    "protect_path": "path",
    "require_tool": "tool_name",
}
_REQUIRED_EVENT = {
    "annotate_tool_result": "after_tool",
    "request_continuation": "turn_end",
    "block_tool": "before_tool",
}
_STOPPED = "It may be a guard, so no turn starts until you mend or remove it."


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
    optional: bool = False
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
    def is_guard(self) -> bool:
        """Whether its command could refuse something, so that it must be heard."""
        return self.on in _GUARDING_EVENTS and not self.optional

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

    def as_meant(self, known: Collection[str], warn: Callable[[str], object]) -> "Hook":
        """Warn of each of its tools that looks misspelt. A hook before a tool holds for both."""
        meant = []
        for name in (name for name in self.tools if name not in known):
            for near in get_close_matches(name, known, n=1, cutoff=0.75):
                warn(f"The hook `{self.id}` names the tool `{name}`. Did you mean `{near}`?")
                meant.append(near)
        return replace(self, tools=(*self.tools, *meant)) if self.on == "before_tool" else self


def load_hooks(folders: ResourceFolders) -> list[Hook]:
    """Load the enabled hooks. A later file's hook replaces an earlier one with the same id.

    Raise `UsageError` for a faulty file or hook that may have been meant to refuse something.
    """
    for path in folders.lost_hook_files():
        raise UsageError(f"The extension {path.parent} has hooks, but is not valid. {_STOPPED}")
    found: dict[str, Hook | UsageError] = {}
    for source in folders.hook_files():
        if source.untrusted_reason:
            if was_trusted(folders.paths, folders.root, source.path) and _has_guard(source.path):
                raise UsageError(describe_lapse(source.path, "may have guards"))
            folders.warn(f"{source.path} is not used. {source.untrusted_reason}")
            continue
        try:
            found.update(_read_hook_file(source.path, folders))
        except (UsageError, OSError) as error:
            raise UsageError(f"{error_sentence(error)} {_STOPPED}") from None
    for fault in (each for each in found.values() if isinstance(each, UsageError)):
        raise fault
    return [hook for hook in found.values() if isinstance(hook, Hook) and hook.enabled]


def _read_entries(path: Path) -> list[Any]:
    with path.open("rb") as file:
        listed = parse_document(file.read(MAX_BYTES + 1), path) or []
    if isinstance(listed, dict):
        check_version(listed, path, FORMAT_VERSION)
        values = {key: value for key, value in _lower_keys(listed).items() if key != "version"}
        listed = values.get("hooks", values) or []
    if not isinstance(listed, list):
        raise UsageError(f"{path} must be a list of hooks, each starting with `- id:`.")
    return listed


def _has_guard(path: Path) -> bool:
    try:
        return any(_may_be_guard(_lower_keys(given)) for given in _read_entries(path))
    except (UsageError, OSError):
        return True


def _lower_keys(given: Any) -> dict[str, Any]:
    return {key.lower(): value for key, value in given.items()} if isinstance(given, dict) else {}


def _read_hook_file(
    path: Path, folders: ResourceFolders
) -> Iterator[tuple[str, Hook | UsageError]]:
    for number, given in enumerate(_read_entries(path), start=1):
        try:
            hook = _parse_hook(given, folders.root, folders.hook_budget_ms)
            yield hook.id, hook
        except SchemaError as error:
            values = _lower_keys(given)
            name = str(values.get("id", number))
            fault = f"hook `{name}` of {path}: {error}"
            if _may_be_guard(values):
                yield str(values.get("id", fault)), UsageError(f"The {fault} {_STOPPED}")
            else:
                folders.warn(f"Skipped the {fault}")


def _may_be_guard(values: dict[str, Any]) -> bool:
    """Tell whether an entry, valid or not, may be meant to refuse something or protect a path."""
    if values.get("enabled") is False or values.get("optional") is True:
        return False
    on, kind = (str(values.get(key)).lower() for key in ("on", "kind"))
    effect = values.get("effect")
    does = str(effect.get("kind")).lower() if isinstance(effect, dict) else ""
    if kind == "effect" or effect:
        return does not in _ADVISING_EFFECTS
    may_refuse = ("before_tool",) if kind == "prompt" else _GUARDING_EVENTS
    return on in may_refuse or on not in get_args(HookEvent)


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
