"""`!command` and `!!command`: the user's own commands, which are neither judged nor confined."""

import asyncio

from quire.agent.session import Session
from quire.core.errors import UsageError
from quire.core.process import Launch
from quire.core.screen import Screen, StyledText
from quire.core.text import KB, as_last_drawn, clip_line
from quire.tools.common.running import run_with_live_output
from quire.workspace.jobs import ending

MOST_SHOWN = 256 * KB
MOST_TOLD = 16 * KB


def is_shell_line(line: str) -> bool:
    """Several lines are never a command, since a pasted log may start with `!`."""
    return line.startswith("!") and "\n" not in line


async def run_for_user(session: Session, screen: Screen, line: str) -> None:
    """Show a command's output and, unless the line starts with `!!`, give it to the model too."""
    is_private = line.startswith("!!")
    sign = "!!" if is_private else "!"
    if not (command := line.removeprefix(sign).strip()):
        raise UsageError("Put a command after the !, as in: !git status")
    services, seen = session.services, [""]
    launch = Launch(("bash", "-c", command), session.project)
    screen.show(StyledText(f"{sign} {command}", "strong"))

    def show(end: str) -> None:
        seen[0] = end
        screen.show_running("running", end)

    try:
        show("")
        status, output = await run_with_live_output(
            services.tool_env.sandbox.outside(), launch, show
        )
    except asyncio.CancelledError:
        screen.show(
            StyledText(as_last_drawn(seen[0]).rstrip("\n")), StyledText("Cancelled.", "quiet")
        )
        raise
    finally:
        screen.show_running(None)
    text, how = as_last_drawn(output.text).rstrip("\n"), ending(status or 0)
    shown = [StyledText(clip_line(text, MOST_SHOWN) or "(no output)", "plain" if text else "quiet")]
    screen.show(*shown, *([StyledText(how, "bad")] if status else []))
    if not is_private:
        told = clip_line(services.tool_env.redact(text), min(MOST_TOLD, services.window.size // 2))
        session.tell(f"The user ran `{command}` ({how}):\n{told}")


def unescaped(line: str) -> str:
    """Drop the backslash that keeps a line from being taken for a command."""
    return line[1:] if line.startswith(("\\/", "\\!")) else line
