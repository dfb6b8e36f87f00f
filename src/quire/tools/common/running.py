"""Running a command while the person watches its output."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quire.core.process import Launch, Runner
from quire.workspace.capture import OutputCapture

_SHOW_EVERY_SECONDS = 0.1


async def run_with_live_output(
    runner: Runner, launch: Launch, show: Callable[[str], object]
) -> tuple[int | None, OutputCapture]:
    """Return the exit status, which is None after a timeout, and the output."""
    output = OutputCapture()
    try:
        with showing_output(lambda: output, show):
            return await runner.run(launch, output), output
    except TimeoutError:
        return None, output


@contextmanager
def showing_output(
    output: Callable[[], OutputCapture], show: Callable[[str], object]
) -> Iterator[None]:
    """Show the last lines of some output whenever it has grown."""

    async def keep_showing() -> None:
        shown = 0
        while True:
            if (now := output()).size != shown:
                shown = now.size
                show(now.latest)
            await asyncio.sleep(_SHOW_EVERY_SECONDS)

    showing = asyncio.create_task(keep_showing())
    try:
        yield
    finally:
        showing.cancel()


def describe_timeout(launch: Launch, argument: str) -> str:
    """Describe a timeout. `argument` shows how the tool takes a longer one, with `{}` for that."""
    seconds = launch.timeout or 0
    more = argument.replace("{}", str(round(4_000 * seconds)))
    return f"stopped after {seconds:g} s; to allow longer, add {more}"
