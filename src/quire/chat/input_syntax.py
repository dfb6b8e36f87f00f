"""The special forms of input: `@path`, `!command`, `!!command`, and a leading backslash."""

import asyncio
import os
import re
from collections.abc import Iterator
from pathlib import Path

from quire.agent.session import Session
from quire.core.errors import UsageError
from quire.core.process import Launch
from quire.core.screen import Screen, StyledText
from quire.core.text import KB, clip_line, collapse_redraws
from quire.tools.common.running import run_with_live_output
from quire.workspace.jobs import describe_exit

MAX_SHOWN = 256 * KB
MAX_FOR_MODEL = 16 * KB

_WORD = re.compile(r"""(?<!\S)(@?)(?:"([^"\n]+)"|'([^'\n]+)'|((?:\\ |\S)+))""")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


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
    launch = Launch(("bash", "-c", command), services.start)
    screen.show(StyledText(f"{sign} {command}", "strong"))

    def show(end: str) -> None:
        nonlocal tail
        tail = end
        screen.show_running("running", end)

    try:
        show("")
        runner = services.tool_env.sandbox.unconfined_runner()
        status, output = await run_with_live_output(runner, launch, show)
    except asyncio.CancelledError:
        screen.show(
            StyledText(collapse_redraws(tail).rstrip("\n")), StyledText("Cancelled.", "quiet")
        )
        raise
    finally:
        screen.show_running(None)
    text = collapse_redraws(output.text).rstrip("\n")
    exit_text = describe_exit(status or 0)
    shown = [StyledText(clip_line(text, MAX_SHOWN) or "(no output)", "plain" if text else "quiet")]
    screen.show(*shown, *([StyledText(exit_text, "bad")] if status else []))
    if not is_private:
        limit = min(MAX_FOR_MODEL, services.window.size // 2)
        excerpt = clip_line(services.redact_afresh(text), limit)
        ran = services.tool_env.redact(command)
        session.tell(f"The user ran `{ran}` ({exit_text}):\n{excerpt}")


def unescape(line: str) -> str:
    """Drop the backslash that keeps a line from being taken for a command."""
    return line[1:] if line.startswith(("\\/", "\\!", "\\@")) else line


def find_mentions(text: str, start: Path) -> list[Path]:
    """Return the existing files that a text names: with `@`, or as the path of an image.

    A path may be quoted or escaped, as it is when a file is dropped on the terminal.
    """
    return list(dict.fromkeys(_find_files(text, start)))


def _find_files(text: str, start: Path) -> Iterator[Path]:
    for at_sign, double, single, bare in _WORD.findall(text):
        name = double or single or bare.replace("\\ ", " ")
        for spelling in (name, name.rstrip(".,;:!?)")):
            path = start / os.path.expanduser(spelling)  # noqa: PTH111
            if (at_sign or spelling.lower().endswith(_IMAGE_SUFFIXES)) and os.path.isfile(path):  # noqa: PTH113
                yield path
                break
