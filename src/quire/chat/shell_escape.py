"""The special forms of input: `@path`, `!command`, `!!command`, and a leading backslash."""

import asyncio

from quire.agent.session import Session
from quire.core.errors import UsageError
from quire.core.process import Launch
from quire.core.screen import Screen, StyledText
from quire.core.text import KB, as_last_drawn, clip_line
from quire.tools.common.running import run_with_live_output
from quire.workspace.jobs import ending

MAX_SHOWN = 256 * KB
MAX_FOR_MODEL = 16 * KB


def is_shell_line(line: str) -> bool:
    """Tell whether a line is a `!command`. Several lines never are: a log may start with `!`."""
    return line.startswith("!") and "\n" not in line


async def run_shell_line(session: Session, screen: Screen, line: str) -> None:
    """Run the user's own command, which is neither judged nor confined, and show its output.

    Unless the line starts with `!!`, the model is given the output too.
    """
    is_private = line.startswith("!!")
    sign = "!!" if is_private else "!"
    if not (command := line.removeprefix(sign).strip()):
        raise UsageError("Put a command after the !, as in: !git status")
    services = session.services
    tail = ""
    launch = Launch(("bash", "-c", command), session.project)
    screen.show(StyledText(f"{sign} {command}", "strong"))

    def show(end: str) -> None:
        nonlocal tail
        tail = end
        screen.show_running("running", end)

    try:
        show("")
        status, output = await run_with_live_output(
            services.tool_env.sandbox.outside(), launch, show
        )
    except asyncio.CancelledError:
        screen.show(StyledText(as_last_drawn(tail).rstrip("\n")), StyledText("Cancelled.", "quiet"))
        raise
    finally:
        screen.show_running(None)
    text = as_last_drawn(output.text).rstrip("\n")
    exit_text = ending(status or 0)
    shown = [StyledText(clip_line(text, MAX_SHOWN) or "(no output)", "plain" if text else "quiet")]
    screen.show(*shown, *([StyledText(exit_text, "bad")] if status else []))
    if not is_private:
        excerpt = clip_line(
            services.tool_env.redact(text), min(MAX_FOR_MODEL, services.window.size // 2)
        )
        session.tell(f"The user ran `{command}` ({exit_text}):\n{excerpt}")


def unescape(line: str) -> str:
    """Drop the backslash that keeps a line from being taken for a command."""
    return line[1:] if line.startswith(("\\/", "\\!")) else line
