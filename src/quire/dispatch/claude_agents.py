"""Claude Code's agent definitions, translated to the front matter of recipes."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.text import format_size, one_line
from quire.storage.documents import FRONT_MATTER, parse_mapping, read_start

FOLDER = ".claude/agents"

_READING_TOOLS = {
    "read": ("read",),
    "notebookread": ("read",),
    "grep": ("grep",),
    "glob": ("find", "ls"),
    "ls": ("ls",),
    "lsp": ("code_nav",),
    "skill": ("context",),
    "webfetch": ("web_fetch",),
}
_TOOLS = _READING_TOOLS | {
    "write": ("write",),
    "edit": ("edit",),
    "multiedit": ("edit",),
    "bash": ("bash", "jobs"),
}
"""Quire's tools that do what each of Claude Code's does, and no more."""
_PARTS = {"notebookedit": ("edit",)}
"""Claude Code's tools that do only a part of what Quire's do. They can deny, but not allow."""
_LIMITS = "(?:dis)?allowed[-_]?tools|tools|permission[-_]?mode|max[-_]?turns|hooks|isolation"
_KEY = re.compile(rf"""(?im)^(?:[ \t]+(?=["']?(?:{_LIMITS})\W))?["']?(\w[\w-]*)["']?[ \t]*:""")
"""Matches a key that starts a line, or one that limits the agent even if it is indented."""
_ITEM = re.compile(r"(\w[\w:*-]*|\*)[ \t]*(\([^)]*\)?)?")
_MAX_DESCRIPTION = 300


class ClaudeAgent(Record, frozen=True):
    """A definition in a recipe's terms. `limited` has the tools that it allows only in part."""

    name: str
    front_matter: dict[str, Any]
    persona: str
    limited: tuple[str, ...]


def read_claude_agent(path: Path, most: int) -> ClaudeAgent | None:
    """Translate a file of up to `most` characters. One with no front matter is no definition.

    Raise `UsageError` if it is faulty, or relies on a restraint that a recipe cannot have.
    """
    text = read_start(path, most + 1)
    if not re.match(r"\s*---", text):
        return None
    parts = re.fullmatch(FRONT_MATTER, text)
    keys = _parse_keys(parts[1], path) if parts else {}
    description = _summary(str(keys.get("description", "")))
    if not (parts and parts[2].strip() and description) or len(text) > most:
        raise UsageError(
            f"{path} needs a `description` between two `---` lines, then a persona, "
            f"in {format_size(most)}."
        )
    if "pretooluse" in str(keys.get("hooks")).lower() or keys.get("isolation"):
        raise UsageError(
            f"{path} relies on `isolation` or a PreToolUse hook, which Quire would not apply. "
            "Write it as a recipe, with only the tools that it may use freely."
        )
    asked = _items(keys.get("tools", keys.get("allowedtools", "*")))
    skills = [name for name, _ in _items(keys.get("skills", ""))]
    tools = _choose_tools(keys, [*asked, ("skill", "")] if skills else asked)
    front: dict[str, Any] = {
        "description": description,
        "tools": {"optional": tools},
        "skills": skills,
    }
    if "maxturns" in keys:
        if not re.fullmatch(r"[1-9][0-9]{0,8}", turns := str(keys["maxturns"])):
            raise UsageError(f"{path}: `maxTurns` must be a whole number above 0.")
        front["budget"] = {"toolCalls": int(turns)}
    name = "-".join(re.findall(r"[\w.]+", str(keys.get("name") or path.stem).lower()))
    limited = [tool + limit for tool, limit in asked if limit and tool.lower() in _TOOLS]
    limited += (tool for tool, _ in asked if not set(_PARTS.get(tool.lower(), ())) <= set(tools))
    return ClaudeAgent(name[:64] or "agent", front, parts[2].strip(), tuple(limited))


def _parse_keys(text: str, path: Path) -> dict[str, Any]:
    """Parse front matter, with folded keys.

    What Claude Code writes is often not YAML: a description has colons, and runs over lines. Each
    value is then the text up to the next key.
    """
    with suppress(UsageError):
        values = parse_mapping(text.encode(), path, newest=None)
        # The parser drops a key that has no value, but an empty list of tools allows none.
        listed = re.findall(r"""(?im)^["']?((?:allowed[-_]?)?tools)["']?[ \t]*:""", text)
        values = dict.fromkeys(listed, "") | values
        return {_fold(str(key)): value for key, value in values.items()}
    keys: dict[str, Any] = {}
    pieces = _KEY.split(text)
    for key, value in zip(map(_fold, pieces[1::2]), pieces[2::2], strict=True):
        if key in keys and re.fullmatch(_LIMITS, key):
            raise UsageError(f"{path} has `{key}` twice. Keep one.")
        bare = value if key == "description" else re.sub(r"(?m)(^|\s)#.*", "", value)
        keys.setdefault(key, re.sub(r"\A[|>][+-]?\s", "", bare.strip()).strip("\"' \n"))
    return keys


def _fold(key: str) -> str:
    return re.sub(r"[-_]", "", key.lower())


def _items(listed: object) -> list[tuple[str, str]]:
    """Split a list, or text with commas, into names, each with any limit in brackets."""
    return _ITEM.findall(", ".join(map(str, listed)) if isinstance(listed, list) else str(listed))


def _choose_tools(keys: dict[str, Any], asked: list[tuple[str, str]]) -> list[str]:
    """Map the tools. One that is allowed or denied only in part, as `Bash(git:*)`, is left out."""
    offered = _READING_TOOLS if str(keys.get("permissionmode")).lower() == "plan" else _TOOLS
    names = [name.lower() for name, limit in asked if not limit]
    wanted = offered if "*" in names or names[:2] == ["all", "tools"] else names
    barred = [name.lower() for name, _ in _items(keys.get("disallowedtools", ""))]
    every = _TOOLS | _PARTS
    denied = {t for name in (every if "*" in barred else barred) for t in every.get(name, ())}
    return [tool for name in wanted for tool in offered.get(name, ()) if tool not in denied]


def _summary(description: str) -> str:
    """Return a description without the example dialogues that often follow it."""
    text = description.replace("\\n", " ")
    return one_line(re.split(r"(?i)(?<=.)(?:Examples?:|<example>)", text)[0], _MAX_DESCRIPTION)
