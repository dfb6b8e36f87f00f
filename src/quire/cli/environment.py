"""`env`, through which a command reaches its folders, settings, sessions and child processes."""

import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

import click

from quire.cli.output import show_error, show_errors
from quire.settings.paths import Paths

if TYPE_CHECKING:
    from quire.cli.progress import ProgressReport
    from quire.core.process import Runner
    from quire.extensions.resources import ResourceFolders
    from quire.ledger.store import SessionStore
    from quire.settings.layers import Configuration
    from quire.settings.schema import Settings

_T = TypeVar("_T")


class CommandEnvironment:
    """The surroundings of the running command.

    Each member imports what it needs when it is used. Nothing is cached, so a command that has
    edited the settings or changed directory sees the result.
    """

    @property
    def paths(self) -> Paths:
        return Paths.from_environment()

    @property
    def start(self) -> Path:
        """The working directory, to which the paths that the user types are relative."""
        return Path.cwd()

    @property
    def root(self) -> Path:
        """The root of the project that the working directory is in."""
        from quire.settings.project_root import enter_project

        return enter_project(self.paths.state, self.start, stores_data=False)

    @property
    def undo_root(self) -> Path:
        """The folder whose undo history applies here, which is nearly always the root."""
        from quire.settings.project_root import find_undo_root

        return find_undo_root(self.paths, self.root, self.start)

    @property
    def api_key(self) -> str | None:
        """The value of an `--api-key` that came before the command."""
        key: str | None = click.get_current_context().find_root().params["api_key"]
        return key

    @property
    def sessions(self) -> "SessionStore":
        from quire.ledger.store import SessionStore

        return SessionStore(self.paths.sessions)

    def load_configuration(self, *, show_warnings: bool = False) -> "Configuration":
        from quire.settings.layers import load_configuration

        configuration = load_configuration(self.paths, self.root)
        if show_warnings:
            show_errors(configuration.warnings)
        return configuration

    def load_settings(self, *, show_warnings: bool = False) -> "Settings":
        return self.load_configuration(show_warnings=show_warnings).settings

    def resource_folders(self) -> "ResourceFolders":
        """Return the folders in which a session here would look for skills and MCP servers."""
        from quire.extensions.resources import ResourceFolders

        return ResourceFolders(self.paths, self.root, self.load_settings(), show_error)

    def run_with_processes(self, work: "Callable[[Runner], Awaitable[_T]]") -> _T:
        """Run `work` in a new event loop, with a runner of child processes that ends with it."""
        import asyncio

        from quire.workspace.processes import Processes

        async def run() -> _T:
            async with aclosing(Processes(self.root)) as runner:
                return await work(runner)

        return asyncio.run(run())

    def exit(self, status: int) -> NoReturn:
        """End the command with this exit status."""
        raise click.exceptions.Exit(status)

    @contextmanager
    def show_progress(self) -> "Iterator[ProgressReport]":
        """Yield a progress report on standard error, and erase its status line afterwards."""
        from quire.cli.progress import ProgressReport

        progress = ProgressReport(live=sys.stderr.isatty())
        try:
            yield progress
        finally:
            progress.set_status("")


env = CommandEnvironment()
