"""How much of a window the fixed prompt may take, and which tools that leaves."""

from collections.abc import Collection, Mapping

from quire.context.tokens import prompt_tokens
from quire.core.model import ModelInfo, Prompt
from quire.core.tool import Tool

WHOLE_PROMPT_ABOVE = 16_384
SHORT_TEXT_UP_TO = 8_192

_SHARE_FOR_TOOLS = 1 / 16
_ALWAYS = ("read", "write", "edit", "bash", "verify", "context")
_WHILE_THEY_FIT = ("grep", "find", "jobs", "ls", "ask_user", "git", "code_nav")


def prompt_window(model: ModelInfo) -> int:
    """Return the window that the prompt is sized for. A small model is lost in a long one."""
    return min(model.window, SHORT_TEXT_UP_TO) if model.small else model.window


def offered_tools(tools: Mapping[str, Tool], own: Collection[str], model: ModelInfo) -> list[str]:
    """Name the tools to offer. The caller's `own` always are, and the rest can still be called."""
    if (window := prompt_window(model)) > WHOLE_PROMPT_ABOVE:
        return list(tools)
    chosen = list(_ALWAYS)
    for name in (name for name in _WHILE_THEY_FIT if name in tools):
        specs = tuple(tools[each].spec for each in (*chosen, name))
        if prompt_tokens(Prompt("", specs)) > window * _SHARE_FOR_TOOLS:
            break
        chosen.append(name)
    return list(dict.fromkeys((*chosen, *own)))
