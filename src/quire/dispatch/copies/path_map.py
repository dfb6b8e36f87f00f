"""Naming the project's files by their paths in a node's copy, and the copy's by those here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from quire.core.errors import ToolError
from quire.core.process import Sink
from quire.core.records import Record
from quire.dispatch import protocol
from quire.dispatch.folder_names import FolderRenamer


class PathMap(Record, frozen=True):
    """The root of a project here, and that of its copy."""

    local: str
    remote: str

    def there(self, text: str | Path) -> str:
        return FolderRenamer({self.local: self.remote})(str(text))

    def here(self, text: str) -> str:
        return text.replace(self.remote, self.local)

    def command(self, command: protocol.Command) -> protocol.Command:
        """Return a command for the copy, where undo need save nothing, as the merge is undone."""
        argv = tuple(map(self.there, command.argv))
        if argv != command.argv and quote(self.remote) != self.remote:
            raise ToolError(
                f"Not run: the project is at {self.remote} on the node, which would need other "
                "quotes. Name its files by relative paths."
            )
        sandbox, roots = command.sandbox, command.write_roots
        return replace(
            command,
            root=self.remote,
            project=self.remote,
            sandbox=replace(
                sandbox,
                writable=list(map(self.there, sandbox.writable)),
                readable=list(map(self.there, sandbox.readable)),
            ),
            guarded=tuple(self.there(p) for p in command.guarded if self.there(p) != p),
            write_roots=roots and tuple(map(self.there, roots)),
            argv=argv,
            cwd=self.there(command.cwd),
            env={name: self.there(value) for name, value in command.env.items()},
            undo=replace(command.undo, exclude=["**"]),
        )

    @contextmanager
    def output_to(self, out: Sink) -> Iterator[Sink]:
        """Yield a sink that passes output on with this machine's paths, however it is cut up."""
        remote, local = os.fsencode(self.remote), os.fsencode(self.local)
        waiting = b""

        def sink(chunk: bytes) -> None:
            nonlocal waiting
            *earlier, last = (waiting + chunk).split(remote)
            starts = range(max(0, len(last) - len(remote)), len(last) + 1)
            end = next(at for at in starts if remote.startswith(last[at:]))
            waiting = last[end:]
            out(local.join([*earlier, last[:end]]))

        try:
            yield sink
        finally:
            out(waiting)
