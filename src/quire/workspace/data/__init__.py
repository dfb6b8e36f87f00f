"""Describing files of arrays and PDFs as text, in a child process that may crash or be stopped."""

import sys
from pathlib import Path

from quire.core.errors import ToolError
from quire.core.process import Launch, Runner, ignore
from quire.core.records import Record, to_json

SECONDS = 30
HAS_MORE = 3
"""The child's status when it has stopped because enough was printed."""
FAILED = 4
"""The child's status when its last line says why it could not go on."""


class DataRequest(Record, frozen=True):
    """What to describe. After `skip` lines, the text need only fill `lines` or `room` bytes."""

    format: str
    pages: str | None
    variable: str | None
    skip: int
    lines: int
    room: int


async def describe(path: Path, request: DataRequest, runner: Runner) -> tuple[bytes, bool]:
    """Return the text and whether that is all of it, or raise `ToolError` if there is none."""
    argv = [sys.executable, "-P", "-m", __name__, str(path), to_json(request).decode()]
    # The NetCDF library reads settings from its working folder, so that is not the project.
    launch = Launch(argv, Path("/"), SECONDS, {"OPENBLAS_NUM_THREADS": "1"})
    output = bytearray()
    try:
        status = await runner.run(launch, output.extend, ignore)
        reason = f"The reader crashed with status {status}. The file may be damaged."
    except TimeoutError:
        status = None
        reason = f"Reading took over {SECONDS} s. Ask for fewer `pages`, or for one `variable`."
    if status in (0, HAS_MORE):
        return bytes(output), status == 0
    lines = output.decode(errors="replace").splitlines()
    if status == FAILED and lines:
        reason = lines.pop()
    if len(lines) <= request.skip:
        raise ToolError(reason)
    return "\n".join([*lines, f"[{reason}]\n"]).encode(), True
