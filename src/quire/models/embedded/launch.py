"""Starting and stopping the model server, and the messages that Quire exchanges with it.

A `ServeRequest` goes in, and each `Report` comes out as a line of JSON.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from quire.core.errors import QuireError, UsageError
from quire.core.events import Listener, Notice, Progress
from quire.core.process import Launch, Runner
from quire.core.records import Record, to_json
from quire.core.text import KB, did_you_mean
from quire.models.embedded.catalog import EMBEDDED_MODELS


class ServeRequest(Record, frozen=True):
    """What to serve. It goes on standard input, where other users cannot see the key."""

    model: str | None
    folder: str
    key: str
    window: int | None
    kv_cache: str | None


class Ready(Record, frozen=True, tag=True):
    """The server is listening, with this model loaded."""

    url: str
    model: str
    window: int
    parameters: int
    has_gpu: bool


class Failed(Record, frozen=True, tag=True):
    """The server could not start."""

    reason: str


Report = Notice | Progress | Ready | Failed


def model_argument(name: str | None) -> str | None:
    """Return a catalog name or the absolute path of a GGUF file."""
    if name is None or name.lower() in EMBEDDED_MODELS:
        return name and name.lower()
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    if not path.is_file():
        raise UsageError(
            f"`{name}` is neither a GGUF file nor an embedded model. "
            f"{did_you_mean(name, EMBEDDED_MODELS)}"
        )
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise UsageError(f"{path} is not a GGUF file. Download or convert it again.")
    return str(path)


@asynccontextmanager
async def embedded_server(
    request: ServeRequest, runner: Runner, emit: Listener
) -> AsyncIterator[Ready]:
    """Run the server for the length of the block, fetching its model first if need be."""
    if not all(map(find_spec, ("xllamacpp", "huggingface_hub", "gguf"))):
        raise UsageError(
            "The embedded model needs Quire's `local` extra. "
            'In a checkout of Quire, run: pip install ".[local]"'
        )
    outcome: asyncio.Future[Ready | Failed] = asyncio.get_running_loop().create_future()
    unread = bytearray()
    log = bytearray()

    def on_reports(chunk: bytes) -> None:
        *lines, unread[:] = (unread + chunk).split(b"\n")
        for line in lines:
            report = msgspec.json.decode(line, type=Report)
            if not isinstance(report, Ready | Failed):
                emit(report)
            elif not outcome.done():
                outcome.set_result(report)

    def on_log(chunk: bytes) -> None:
        log[:] = (log + chunk)[-KB:]

    argv = (sys.executable, "-P", "-m", "quire.models.embedded.serve")
    launch = Launch(argv, Path.cwd(), stdin=to_json(request))
    server = asyncio.create_task(runner.run(launch, on_reports, on_log))
    try:
        either: list[asyncio.Future[Any]] = [outcome, server]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        report = (
            outcome.result() if outcome.done() else Failed(f"It exited with {server.result()}.")
        )
        if isinstance(report, Failed):
            log_tail = log.decode(errors="replace").strip()
            raise QuireError(
                f"The embedded model did not start. {report.reason}\n{log_tail}".strip()
            )
        yield report
    finally:
        server.cancel()
        await asyncio.wait([server])
