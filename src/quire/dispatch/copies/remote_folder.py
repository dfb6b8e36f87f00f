"""What is done to a copy on its node, with only a shell, git and tar.

| In `projects/PROJECT` | Is |
|---|---|
| `git` | The objects that were sent, and a ref for each copy |
| `COPY/index` | The files of a copy as they were sent |
| `COPY/turns+` | Links to the undo logs of the work since then |
| `COPY/NAME` | The copy, whose own `.git` is made anew each time and never trusted |
"""

import asyncio
import hashlib
import io
import os
import re
import shutil
import tarfile
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import IO, BinaryIO

from msgspec.structs import replace

from quire.core.records import Record, new_id
from quire.core.text import KB, MB
from quire.dispatch.copies.login_shell import LoginShell
from quire.dispatch.copies.source_store import SourceCommit
from quire.dispatch.transports import NodeError
from quire.dispatch.workdir import TURN_LINKS, in_workdir
from quire.settings.schema import Node
from quire.workspace.git import split_fields
from quire.workspace.undo.changes import pair_touches
from quire.workspace.undo.log import Settled, SnapshotMark, Touched, parse_log
from quire.workspace.undo.scanned import busy_slices

LINK = "120000"
PROGRAM = "100755"
PLAIN = "100644"

_RAW_BYTES = "* -text -eol -filter -ident -working-tree-encoding"
_STORE_FILES = {
    "HEAD": "ref: refs/heads/none",
    "config": r"[gc]\nautoDetach=false\npackRefs=false\n[core]\nlogAllRefUpdates=false",
    "info/attributes": _RAW_BYTES,
}
_NO_GIT = "git is not on the PATH of a command that ssh runs. Install it, or load it in ~/.bashrc"
_NEW_FILES = "git ls-files -z --others --exclude-standard"
_DELETED_BETWEEN = (
    'git --git-dir="${0%/*/*}" diff-tree -r -z --name-only --diff-filter=D "$1" "$2" || :'
)
"""Takes the path of a turn's log, and two trees of the store that it is in."""
_BRIEF_SECONDS = 60
_IN_GIT = ("file", "link")


class FetchedFile(Record, frozen=True):
    """A file from a node, with git's mode and id. For a link, `place` holds the target."""

    mode: str
    blob: str
    place: Path
    written_at: float = 0
    """In seconds, by the node's clock."""

    @property
    def entry(self) -> str:
        return f"{self.mode} {self.blob}"


class CopyState(Record, frozen=True):
    """Where a copy is, whether it has been filled, and the commits that its node has."""

    root: str
    is_filled: bool
    commits: list[str]


class CopyChanges(Record, frozen=True):
    """How a copy differs from what was sent. Ignored files are not among the `new`."""

    modified: list[str]
    deleted: list[str]
    new: list[str]


class RemoteFolder:
    """One copy on a node. The names that it returns are the node's word, and are not checked."""

    def __init__(self, shell: LoginShell, node: Node, project: str, name: str) -> None:
        self._shell = shell
        self._node = node
        self._name = name
        self._start = (
            f"top={in_workdir(node, 'projects', project)}; copy=$top/{name}; "
            f"work=$copy/{project.rpartition('-')[0]}; "
            f"command -v git >/dev/null || {{ echo {quote(_NO_GIT)} >&2; exit 1; }}; "
            'export GIT_DIR="$top/git" GIT_WORK_TREE="$work" GIT_INDEX_FILE="$copy/index" '
            'HOME="$top" XDG_CONFIG_HOME="$top" GIT_CONFIG_NOSYSTEM=1 COPYFILE_DISABLE=1 LC_ALL=C'
        )
        self._enter = f'{self._start}; cd "$work"'

    async def prepare(self) -> CopyState:
        lines = [
            self._start,
            'mkdir -p "$GIT_DIR/objects" "$GIT_DIR/refs/copies" "$GIT_DIR/info" "$work"',
            'chmod 700 "$top"; cd "$GIT_DIR"',
            *(
                f"[ -s {name} ] || {{ printf '{text}\\n' >new$$; mv new$$ {name}; }}"
                for name, text in _STORE_FILES.items()
            ),
            "cat refs/copies/* 2>/dev/null || :",
            r"""[ ! -f "$GIT_INDEX_FILE" ] || echo filled; printf '\0'; cd "$work"; pwd -P""",
        ]
        about, _, root = os.fsdecode(await self._shell.output_of("; ".join(lines))).partition("\0")
        commits = re.findall(r"(?m)^[0-9a-f]{40}$", about)
        return CopyState(root.removesuffix("\n"), "filled" in about, commits)

    async def check_out(self, commit: SourceCommit, pack: BinaryIO, *, afresh: bool) -> list[str]:
        """Make the copy's files those of a commit, and list the others that are not ignored.

        Only a file that differs is written, and so gets the node's time.
        """
        lines = (
            self._enter,
            'rm -f "$GIT_INDEX_FILE.lock"' + ' "$GIT_INDEX_FILE"' * afresh,
            "git index-pack --stdin --fix-thin >/dev/null || "
            '{ rm -f "$GIT_DIR"/objects/pack/tmp_*; exit 1; }',
            f'echo {commit.id} >"$copy/ref"; mv "$copy/ref" "$GIT_DIR/refs/copies/{self._name}"',
            f'rm -rf "$copy/{TURN_LINKS}"; mkdir "$copy/{TURN_LINKS}"',
            f"git read-tree --reset -u {commit.id}",
            "rm -rf .git; mkdir -p .git/objects/info .git/refs/heads .git/info",
            "echo ../../../../git/objects >.git/objects/info/alternates",
            f"echo ref: refs/heads/copy >.git/HEAD; echo {commit.head} >.git/refs/heads/copy",
            f"echo '{_RAW_BYTES}' >.git/info/attributes",
            r"printf '[core]\nrepositoryformatversion=0\n' >.git/config",
            'cp -p "$GIT_INDEX_FILE" .git/index',
            f'GIT_INDEX_FILE="$work/.git/index" git read-tree --reset {commit.head} & {_NEW_FILES}',
            "wait $!; git gc --auto --quiet >&2 || :",
        )
        output = bytearray()
        await self._shell.run("; ".join(lines), pack, output.extend)
        return split_fields(output)

    async def changes(self) -> CopyChanges:
        gone = quote("the copy of the project is gone, as when a scratch folder is purged")
        lines = (
            self._start,
            f'[ -f "$GIT_INDEX_FILE" ] && [ -d "$work" ] || {{ echo {gone} >&2; exit 1; }}',
            rf"""cd "$work"; git diff-files --name-status -z; printf '\0'; {_NEW_FILES}""",
        )
        fields = split_fields(await self._shell.output_of("; ".join(lines)))
        end = [*fields, ""].index("")
        changed = list(zip(fields[:end:2], fields[1:end:2], strict=False))
        return CopyChanges(
            [name for status, name in changed if status != "D"],
            [name for status, name in changed if status == "D"],
            fields[end + 1 :],
        )

    async def deleted_by_work(self) -> set[str]:
        """Return what the work itself deleted, by its undo logs. A purge is in none.

        Snapshots cannot tell the two apart, so they count only around a command that was brief.
        """
        reading = r'readlink "$f" && cat "$f"; printf "\0"'
        script = f'{self._start}; for f in "$copy/{TURN_LINKS}"/*; do ({reading}) || :; done'
        touches: list[tuple[Touched, Settled | None]] = []
        trees: list[str] = []
        for log in (await self._shell.output_of(script)).split(b"\0"):
            place, _, text = log.partition(b"\n")
            lines = parse_log(text.splitlines())
            touches += pair_touches(lines)
            for start, end in busy_slices(each for each in lines if isinstance(each, SnapshotMark)):
                if start.snapshot != end.snapshot and end.time - start.time < _BRIEF_SECONDS:
                    trees += os.fsdecode(place), start.snapshot.tree, end.snapshot.tree
        latest = {t.path: left for t, left in sorted(touches, key=lambda pair: pair[0].time)}
        deleted = {p for p, left in latest.items() if not left or left.after.kind not in _IN_GIT}
        if trees:
            deleted.update(await self._ask(f"xargs -0 -n 3 sh -c {quote(_DELETED_BETWEEN)}", trees))
        return deleted

    async def ignored(self) -> list[str]:
        """List what the copy ignores, with one name for a whole folder."""
        return await self._ask(f"{_NEW_FILES} --ignored --directory", ())

    async def fitting(self, pattern: str) -> list[str]:
        """List the files that fit a glob, or are in a folder that does. No link is followed."""
        specs = [f":(glob){pattern}", f":(glob){pattern}/**"]
        return await self._ask("xargs -0 git ls-files -z --cached --others --", specs)

    async def older_than_sending(self, names: Collection[str]) -> set[str]:
        """Choose the files that nothing has written since the copy was last brought up to date."""
        if not names:
            return set()
        test = quote(r"""for f; do [ "$0" -nt "$f" ] && printf '%s\0' "$f"; done; exit 0""")
        ref = f'"$GIT_DIR/refs/copies/{self._name}"'
        return set(await self._ask(f"xargs -0 sh -c {test} {ref}", names))

    async def remove(self, names: Collection[str]) -> None:
        removing = 'rm -f "$@" && for f; do rmdir -p "${f%/*}" 2>/dev/null; done; exit 0'
        if names:
            await self._ask(f"xargs -0 sh -c {quote(removing)} sh", (f"./{n}" for n in names))

    async def fetch(
        self, names: Collection[str], folder: Path, largest: int | None = None
    ) -> dict[str, FetchedFile]:
        """Stream files into a folder, but not those that are gone, special or too large."""
        if not names:
            return {}
        size = f"-size -{largest + 1}c" if largest else ""
        choosing = rf'find "$@" -prune \( -type l -o -type f -perm -400 {size} \) -print0'
        # A status of 1 says that a file was still being written.
        script = f"xargs -0 sh -c {quote(choosing)} sh | tar -cf - --null -T - || [ $? = 1 ]"
        given = io.BytesIO(_joined(f"./{name}" for name in names))
        reading, writing = os.pipe()
        with ThreadPoolExecutor(1) as thread:
            unpacking = thread.submit(_unpack, reading, set(names), folder)
            with suppress(BrokenPipeError), os.fdopen(writing, "wb") as pipe:
                await self._shell.run(f"{self._enter}; {script}", given, pipe.write)
            try:
                return await asyncio.wrap_future(unpacking)
            except tarfile.TarError as error:
                raise NodeError(f"{self._node.id} sent a damaged archive: {error}.") from None

    async def _ask(self, script: str, given: Iterable[str]) -> list[str]:
        return split_fields(await self._shell.output_of(f"{self._enter}; {script}", _joined(given)))


def _joined(fields: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{field}\0" for field in fields))


def _unpack(descriptor: int, names: set[str], folder: Path) -> dict[str, FetchedFile]:
    """Save the members of an archive that were asked for. No link is made."""
    found: dict[str, FetchedFile] = {}
    with os.fdopen(descriptor, "rb") as pipe:
        with tarfile.open(fileobj=pipe, mode="r|", bufsize=256 * KB) as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                if name not in names or name in found:
                    continue
                place = folder / name
                if place.exists():  # this file system ignores letter case
                    place = folder / new_id()
                place.parent.mkdir(parents=True, exist_ok=True)
                if member.issym():
                    target = os.fsencode(member.linkname)
                    found[name] = _save(LINK, io.BytesIO(target), len(target), place)
                elif member.islnk() and (first := found.get(member.linkname.removeprefix("./"))):
                    shutil.copy(first.place, place)
                    found[name] = FetchedFile(first.mode, first.blob, place)
                elif member.isfile() and (content := archive.extractfile(member)):
                    mode = PROGRAM if member.mode & 0o100 else PLAIN
                    found[name] = _save(mode, content, member.size, place)
                if name in found:
                    found[name] = replace(found[name], written_at=member.mtime)
        while pipe.read(MB):
            pass
    return found


def _save(mode: str, content: IO[bytes], size: int, place: Path) -> FetchedFile:
    blob = hashlib.sha1(b"blob %d\0" % size)
    place.touch(0o777 if mode == PROGRAM else 0o666)
    with place.open("wb") as file:
        while piece := content.read(256 * KB):
            blob.update(piece)
            file.write(piece)
    return FetchedFile(mode, blob.hexdigest(), place)
