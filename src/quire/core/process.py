"""The `Runner` protocol, through which packages below `workspace` run child processes."""

from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from operator import call
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from quire.core.records import Record

Sink = Callable[[bytes], object]


class ShellUse(Record, frozen=True):
    """How a `bash -c` takes part in its session's shell state, where there is one."""

    keeps_changes: bool = False
    """Later commands get what it sets."""
    is_check: bool = False
    """No remembered function or alias may stand in for a program."""
    reset: bool = False
    """The state is forgotten first."""


class Launch(Record, frozen=True):
    """A program to run. `env` adds to the user's environment, and None takes a variable out.

    Programs in the project are not on the `PATH` unless `env` puts them there, so that a command
    cannot plant a `git` for Quire to run. `timeout` is in seconds. A `feed` is written to its
    input as it comes, in place of `stdin`, and its end closes that input.
    """

    argv: Sequence[str]
    cwd: Path
    timeout: float | None = None
    env: Mapping[str, str | None] = {}
    stdin: bytes = b""
    feed: AsyncIterable[bytes] | None = None
    start_with: Callable[[Callable[[], Any]], Any] = call
    """Is given the function that starts the process, and must call it, at each try."""
    shell: ShellUse | None = None
    terminal: int | None = None
    """The descriptor of a terminal, which gets what would go to the last sink."""
    gathers_output: bool = False
    """Whether its standard output may be passed on a little late, and in fewer pieces."""


class Runner(Protocol):
    """A service that starts child processes and sees that they end."""

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        """Run to the end and return the exit status, negative for a signal.

        Without `err`, both streams go to `out` in the order written. A timeout raises
        `TimeoutError`; it and cancellation stop the program and all that it started.
        """


class WithEnvironment(Record, frozen=True):
    """A runner that adds environment variables to everything that another one runs."""

    runner: Runner
    env: Mapping[str, str | None]

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        return await self.runner.run(replace(launch, env={**self.env, **launch.env}), out, err)


class WithPrefix(Record, frozen=True):
    """A runner that starts each program through another, whose words may depend on the folder."""

    runner: Runner
    prefix: Callable[[Path], Sequence[str]]

    async def run(self, launch: Launch, out: Sink, err: Sink | None = None) -> int:
        argv = [*self.prefix(launch.cwd), *launch.argv]
        return await self.runner.run(replace(launch, argv=argv), out, err)


def ignore(*_: object) -> None:
    """Do nothing. This is the callback to pass when nobody listens."""
