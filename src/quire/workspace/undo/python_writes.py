"""Saving the files that a Python tool's own code is about to change, by Python's audit events.

No filter can pause a part of Quire's own process. Compiled code raises no such events.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar
from functools import cache
from typing import Any

from quire.workspace.interception.operations import Action, Operation
from quire.workspace.undo.coverage import Coverage
from quire.workspace.undo.saver import Writer
from quire.workspace.undo.spans import CommandObserver, Span

_listener = ContextVar[Callable[[Operation], None] | None]("listener", default=None)


@asynccontextmanager
async def saving_python_writes(span: Span, coverage: Coverage) -> AsyncIterator[None]:
    """Record as a span's what this task changes, and the tasks and threads that get its context."""
    observer = CommandObserver(span, Writer(span.number, coverage))

    def before(operation: Operation) -> None:
        paths = filter(None, (operation.path, operation.destination))
        if span.is_in_call and any(coverage.zone(path).kind == "covered" for path in paths):
            Context().run(observer.before, operation)  # where what saving does is not heard

    _install_hook()
    token = _listener.set(before)
    try:
        yield
    finally:
        _listener.reset(token)
        await asyncio.shield(asyncio.to_thread(observer.settle))


@cache
def _install_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (listener := _listener.get()) and (operation := _operation_of(event, arguments)):
            listener(operation)

    sys.addaudithook(hook)


def _operation_of(event: str, arguments: tuple[Any, ...]) -> Operation | None:
    match event, arguments:
        case "open", (path, _, flags) if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            if not isinstance(path, int):
                return Operation(_open_action(flags), os.path.realpath(_entry(path)))
        case "os.truncate", (path, _) if not isinstance(path, int):
            return Operation("write", os.path.realpath(_entry(path)))
        case "os.chmod" | "os.chown" | "os.utime", (path, *_, folder) if not isinstance(path, int):
            return Operation("metadata", os.path.realpath(_entry(path, folder)))
        case "os.remove" | "os.rmdir", (path, folder):
            return Operation("unlink", _entry(path, folder))
        case ("os.mkdir", (path, _, folder)) | ("os.symlink", (_, path, folder)):
            return Operation("create", _entry(path, folder))
        case "os.rename" | "os.link", (old, new, old_folder, new_folder):
            action: Action = "link" if event == "os.link" else "rename"
            return Operation(action, _entry(old, old_folder), _entry(new, new_folder))
    return None


def _open_action(flags: int) -> Action:
    if flags & os.O_EXCL:
        return "create"
    return "append" if flags & os.O_APPEND and not flags & os.O_RDWR else "write"


def _entry(path: Any, folder: int = -1) -> str:
    """Return a path with the links above it resolved. It may start at an open `folder`."""
    start = "" if folder < 0 else f"/proc/self/fd/{folder}"
    above, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))  # noqa: PTH118
    return os.path.normpath(f"{os.path.realpath(above).rstrip('/')}/{name}")
