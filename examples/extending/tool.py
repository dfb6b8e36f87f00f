"""A tool that finds the largest residual in a solver's log."""

import re
from pathlib import Path

from quire.core.effects import Reads
from quire.core.errors import ToolError
from quire.core.tool import ToolContext, tool


@tool(effects=lambda args: [Reads(args.log)], capability="read-only", kind="read")
def worst_residual(session: ToolContext, log: str) -> str:
    """Give the largest residual in a solver's log."""
    text = Path(session.root, log).read_text(errors="replace")
    residuals = [float(each) for each in re.findall(r"residual *= *([-+.\de]+)", text)]
    if not residuals:
        raise ToolError(f"{log} has no line like `residual = 1e-6`. Name a solver's log.")
    return f"{max(residuals):g}"
