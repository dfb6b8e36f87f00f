"""/copy, which puts an answer on the user's clipboard."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from quire.chat.controller import ChatController
from quire.chat.registry import command
from quire.core.errors import QuireError, UsageError
from quire.core.messages import AssistantMessage
from quire.core.process import Launch, ignore
from quire.core.text import escape_controls, format_count, line_count
from quire.ledger.entries import MessageEntry

_TIMEOUT_SECONDS = 3


@command("copy [n]", anytime=True, gives_way=True)
async def copy(chat: ChatController, argument: str) -> None:
    """Copy the last answer as Markdown, or the nth from the end."""
    messages = (e.message for e in chat.journal.ledger.branch() if isinstance(e, MessageEntry))
    answers = [m.text for m in messages if isinstance(m, AssistantMessage) and m.text.strip()]
    if not answers:
        raise QuireError("There is no answer to copy yet.")
    numbered = {str(number): text for number, text in enumerate(reversed(answers), start=1)}
    if (answer := numbered.get(argument.strip() or "1")) is None:
        raise UsageError(f"Give a number from 1, for the last answer, to {len(answers)}.")
    text = escape_controls(answer.strip("\n"))  # it may be pasted into a terminal
    chat.screen.copy(text)
    is_taken = False
    for argv in _clipboard_programs():
        launch = Launch(argv, chat.root, _TIMEOUT_SECONDS, stdin=text.encode())
        with suppress(OSError):  # it is not installed, or does not answer
            is_taken |= await chat.services.tool_env.runner.run(launch, ignore) == 0
    lines = format_count(line_count(text), "line")
    unsure = f"Sent {lines} to the terminal's clipboard. If it takes none (OSC 52), use /export."
    chat.notify(f"Copied {lines}." if is_taken else unsure)


def _clipboard_programs() -> Iterator[list[str]]:
    """Yield the commands for where a terminal may ignore a program's own request, as tmux does."""
    if os.environ.get("TMUX"):
        yield ["tmux", "load-buffer", "-w", "-"]
    if sys.platform == "darwin" and not os.environ.get("SSH_CONNECTION"):
        yield ["pbcopy"]
    elif os.environ.get("WAYLAND_DISPLAY"):
        yield ["wl-copy"]
    elif os.environ.get("DISPLAY"):
        yield from (["xclip", "-selection", "clipboard"], ["xsel", "--clipboard", "--input"])
