"""Collecting the tools of a session: the built-in ones, those of packages, and the caller's."""

from collections.abc import Callable, Sequence
from functools import cache

from quire.agent.prompt import offered_tools
from quire.agent.services import SessionServices
from quire.agent.toolset import ToolFactory, Toolset
from quire.core.discovery import definitions
from quire.core.tool import Tool, ToolCapability
from quire.dispatch.tools import dispatch_tool, monitor_tool, steer_tool
from quire.extensions.entry_points import load_packaged_tools
from quire.memory.tasks import tasks_tool

_FEATURE_TOOLS = (tasks_tool, dispatch_tool, monitor_tool, steer_tool)
"""Tools that live in the package of their feature, and not in `tools`."""

_FIRST_IN_PROMPT = """
    read write edit bash context grep find ls git jobs verify web_fetch credential_present
    artifact code_nav tasks dispatch monitor steer ask_user
"""
"""The order is fixed so that servers' caches stay valid. A tool that is not named comes after."""


@cache
def built_in_tools() -> dict[str, Tool | ToolFactory]:
    """Return, in the prompt's order, each tool or factory that a module of `tools` defines."""
    found = [*definitions("quire.tools", Tool, ToolFactory), *_FEATURE_TOOLS]
    companions = [each for tool in found if isinstance(tool, Tool) for each in tool.companions]
    by_name = {tool.name: tool for tool in found if tool not in companions}
    return {name: by_name[name] for name in (*_FIRST_IN_PROMPT.split(), *by_name)}


def tool_capabilities(warn: Callable[[str], object]) -> dict[str, ToolCapability]:
    """Return the capability of each tool that a recipe could name, packaged ones included.

    `ledger` is the one that only workers have.
    """
    tools: list[Tool | ToolFactory] = [*load_packaged_tools(warn), *built_in_tools().values()]
    return {tool.name: tool.capability for tool in tools} | {"ledger": "read-only"}


def build_toolset(services: SessionServices, own: Sequence[Tool]) -> Toolset:
    """Make a session's tools. One of the caller's `own` replaces a built-in one of its name."""
    made = (
        each.build(services) if isinstance(each, ToolFactory) else each
        for each in built_in_tools().values()
    )
    tools = {tool.name: tool for tool in (*made, *own) if tool}
    offered = offered_tools(tools, [tool.name for tool in own], services.config.model.info)
    return Toolset(tools, offered)
