"""The tools that a call without a marker may name."""

from quire.core.model import Prompt
from quire.core.schema import Schema

_PATCH: Schema = {"properties": {"patch": {}, "input": {}, "patchText": {}}}


def known_tools(prompt: Prompt) -> dict[str, Schema]:
    """Return the parameters of each offered tool, and of `apply_patch`, which goes with `edit`."""
    offered = {tool.name: tool.parameters for tool in prompt.tools}
    return {"apply_patch": _PATCH} | offered if "edit" in offered else offered
