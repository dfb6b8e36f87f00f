"""Running a command while the person watches its output."""

import asyncio
import re
from collections.abc import Callable

from quire.core.process import Launch, Runner
from quire.core.text import KB
from quire.workspace.capture import OutputCapture, decode_output

_SHOW_EVERY_SECONDS = 0.1
_SHOWN = 4 * KB
_CUT_LINE = re.compile(rb"\A(?:[^\r\n]*+[\r\n](?=.)|\S{1,200})", re.DOTALL)


async def run_with_live_output(
    runner: Runner, launch: Launch, show: Callable[[str], object]
) -> tuple[int | None, OutputCapture]:
    """Return the exit status, which is None after a timeout, and the output."""
    output, end, has_news = OutputCapture(), bytearray(), asyncio.Event()

    def sink(chunk: bytes) -> None:
        output(chunk)
        end[:] = (end + chunk[-_SHOWN:])[-_SHOWN:]
        has_news.set()

    async def keep_showing() -> None:
        while await has_news.wait():
            has_news.clear()
            # A line without its start could be the end of a secret, with nothing to know it by.
            is_cut = output.size > _SHOWN
            show(decode_output(_CUT_LINE.sub(b"", end) if is_cut else end))
            await asyncio.sleep(_SHOW_EVERY_SECONDS)

    showing = asyncio.create_task(keep_showing())
    try:
        return await runner.run(launch, sink), output
    except TimeoutError:
        return None, output
    finally:
        showing.cancel()


def describe_timeout(launch: Launch, argument: str) -> str:
    """Describe a timeout. `argument` shows how the tool takes a longer one, with `{}` for that."""
    seconds = launch.timeout or 0
    more = argument.replace("{}", str(round(4_000 * seconds)))
    return f"stopped after {seconds:g} s; to allow longer, add {more}"
