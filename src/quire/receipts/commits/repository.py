"""Git commands on the user's repository."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.process import Launch, Runner
from quire.core.records import Record
from quire.core.text import KB, clip_line, one_line
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import trusted_search_path, user_environment
from quire.workspace.git import git_launch, git_output, split_fields

NOTES_REF = "refs/notes/quire"

# A replacement would show one commit or tree under the name of another.
_AS_STORED = {"GIT_NO_REPLACE_OBJECTS": "1"}
# Settings can rename trailers or add some, and every clone must read a message alike.
_NO_SETTINGS = {
    "GIT_DIR": f"{os.devnull}/none",
    "GIT_CONFIG_NOSYSTEM": "1",
    **dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_PARAMETERS")),
}


class Commit(Record, frozen=True):
    """A commit as git stores it, with its trailers parsed."""

    id: str
    tree: str
    message: str
    trailers: list[str]


class Repository(Record, frozen=True):
    """A git repository whose work tree starts at `top`."""

    runner: Runner
    top: Path

    @classmethod
    async def containing(cls, runner: Runner, folder: Path) -> Self:
        try:
            upwards = await cls(runner, folder).line("rev-parse", "--show-cdup")  # none if bare
        except QuireError as error:
            raise UsageError(f"Run this in a git repository. In {folder}, {error}") from None
        return cls(runner, (folder / upwards).resolve())

    async def output(self, *arguments: str, stdin: bytes = b"", fine: int = 0) -> bytes:
        """Run git without the repository's hooks. Exit status `fine` is accepted as well as 0."""
        launch = git_launch(self.top, "--literal-pathspecs", *arguments)
        launch = replace(launch, env={**launch.env, **_AS_STORED}, stdin=stdin, timeout=None)
        return await git_output(self.runner, launch, fine)

    async def line(self, *arguments: str, fine: int = 0) -> str:
        return os.fsdecode(await self.output(*arguments, fine=fine)).removesuffix("\n")

    async def names(self, *arguments: str, given: Sequence[str] = (), fine: int = 0) -> set[str]:
        stdin = os.fsencode("".join(f"{name}\0" for name in given))
        return set(split_fields(await self.output(*arguments, stdin=stdin, fine=fine)))

    async def run_as_user(self, *arguments: str, stdin: str = "") -> None:
        """Run git as the user would, with hooks, filters and signing."""
        git = shutil.which("git", path=trusted_search_path(self.top)) or "git"
        path = {"PATH": user_environment(self.top).get("PATH")}
        launch = Launch((git, *arguments), self.top, None, path, os.fsencode(stdin))
        captured = OutputCapture()
        if await self.runner.run(launch, captured) != 0:
            raise QuireError(
                f"Git refused, and made no commit.\n{clip_line(captured.text, 8 * KB)}".strip()
            )

    async def commit(self, revision: str) -> Commit:
        wanted = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        if not (name := await self.line(*wanted, fine=128)):
            raise UsageError(f"`{one_line(revision, 80)}` is not a commit here. See `git log`.")
        heading, _, message = (await self.line("cat-file", "commit", name)).partition("\n\n")
        return Commit(name, heading.split()[1], message, await self.trailers(message))

    async def trailers(self, message: str) -> list[str]:
        parsed = await self._interpret_trailers(message, "--parse")
        return os.fsencode(parsed).decode(errors="backslashreplace").split("\n")[:-1]

    async def with_trailers(self, message: str, trailers: Sequence[str]) -> str:
        options = ("--where=end", "--if-missing=add", "--if-exists=addIfDifferent")
        return await self._interpret_trailers(
            message, *options, *(f"--trailer={each}" for each in trailers)
        )

    async def _interpret_trailers(self, message: str, *options: str) -> str:
        command = ("interpret-trailers", "--no-divider", *options)
        launch = git_launch(self.top, *command, settings={"core.commentChar": "\a"})  # no comments
        text = os.fsencode(f"{message.rstrip()}\n")
        launch = replace(launch, env={**launch.env, **_NO_SETTINGS}, stdin=text)
        return os.fsdecode(await git_output(self.runner, launch))
