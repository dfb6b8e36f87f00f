"""The check `compare` of the `verify` tool."""

from typing import Any

from quire.agent.services import SessionServices
from quire.core.effects import Effect
from quire.core.errors import ToolError
from quire.core.tool import ToolContext, ToolResult


def comparison_effects(services: SessionServices, call: Any) -> list[Effect]:
    """Return the commands that a comparison would run, for the gate to judge."""
    raise ToolError("The check `compare` is not available yet.")


async def run_comparison(
    services: SessionServices,
    session: ToolContext,
    args: tuple[str, ...],
    cwd: str,
    timeout_ms: int | None,
) -> ToolResult:
    """Compare the working tree with its base, and return the report with its evidence."""
    raise ToolError("The check `compare` is not available yet.")
