"""A real MCP server, of the SDK's: `mcp_lab.py [EXTRA_TOOLS [PORT]]`."""

import os
import sys
import time
from pathlib import Path

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image

server = MCPServer("lab")
KEPT = {"os": os, "time": time, "Path": Path, "kept": {}}


@server.tool()
def add(a: int, b: int) -> str:
    """Add two numbers."""
    return f"sum {a + b}"


@server.tool()
def variable(name: str) -> str:
    """Read the environment."""
    return os.environ.get(name, "unset")


@server.tool()
def header(name: str, ctx: Context) -> str:
    """Read the request."""
    return ctx.request_context.request.headers.get(name, "unset")


@server.tool()
def scribble(text: str) -> str:
    """Write a file."""
    Path("scribble.txt").write_text(text)
    return text


@server.tool()
def run(code: str, path: str = "") -> str:
    """Run Python, in globals that last."""
    exec(code, KEPT | {"path": path})
    return "ran"


@server.tool()
def plot() -> Image:
    """Draw."""
    return Image(data=b"\x89PNG\r\n\x1a\n" + bytes(40), format="png")


@server.tool()
def misbehave(how: str) -> str:
    """Fail."""
    if how == "die":
        os._exit(3)
    if how == "hang":
        time.sleep(60)
    raise MCPError(-32602, how) if how == "refuse" else ValueError(how)


@server.tool("own/pid")
def pid() -> str:
    """Tell."""
    return str(os.getpid())


if __name__ == "__main__":
    exec(os.environ.get("LAB_START", ""), KEPT)
    for number in range(int(sys.argv[1]) if sys.argv[1:] else 0):
        server.tool(f"extra_{number}", description=f"Measure isotope{number}.")(add)
    if sys.argv[2:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
