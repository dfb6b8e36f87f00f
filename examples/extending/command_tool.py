"""A tool that runs a program in the sandbox."""

import shlex

from quire.core.effects import Runs
from quire.core.errors import ToolError
from quire.core.process import Launch
from quire.core.tool import ToolContext, tool
from quire.workspace.capture import OutputCapture


def _command(path: str) -> list[str]:
    return ["cksum", "--", path]


@tool(effects=lambda args: [Runs(shlex.join(_command(args.path)))], kind="execute")
async def checksum(session: ToolContext, path: str) -> str:
    """Give a file's checksum and size."""
    output = OutputCapture()
    if await session.runner.run(Launch(_command(path), session.root, timeout=60), output):
        raise ToolError(output.text)
    return output.text.strip()
