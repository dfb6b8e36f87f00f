"""Bringing a candidate's changes into the project, without losing what the user has there."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from quire.core.errors import QuireError
from quire.core.process import Runner, ignore
from quire.core.text import KB, listed, one_line
from quire.dispatch.records import CandidateEdit, StoredFile
from quire.workspace.editing import diff
from quire.workspace.files import real, replace_content
from quire.workspace.git import git_launch
from quire.workspace.textfile import TextFile

_LINK = "120000"
_MOST_SHOWN = 64 * KB


async def apply_edits(
    runner: Runner,
    root: Path,
    blobs: Path,
    edits: Sequence[CandidateEdit],
    is_guarded: Callable[[Path], bool],
) -> None:
    """Merge each file three ways. If any conflicts or is guarded, raise and change nothing."""

    def content(version: StoredFile | None) -> bytes | None:
        return (blobs / version.blob).read_bytes() if version else None

    merged: dict[CandidateEdit, bytes | None] = {}
    refused = []
    for edit in edits:
        path = root / edit.path
        base, theirs = content(edit.before), content(edit.after)
        is_shut = real(path.parent) != path.parent or is_guarded(path)
        if edit.is_uncopied:
            refused.append(f"{edit.path} (too large to keep, or not a plain file)")
        elif is_shut or (path.is_dir() and not path.is_symlink()):
            refused.append(f"{edit.path} (protected, or not a plain path)")
        elif (ours := _present(path)) in (base, theirs):
            merged[edit] = theirs
        elif (
            both := await _merged(runner, ours, base, theirs)
        ) is not None and not path.is_symlink():
            merged[edit] = both
        else:
            refused.append(f"{edit.path} (changed here too; set that aside first)")
    if refused:
        raise QuireError(f"Nothing was applied, because of {listed(refused, 8)}.")
    for edit in sorted(merged, key=lambda edit: edit.after is not None):  # removals make room
        _put(root / edit.path, merged[edit], edit)


def patch_of(blobs: Path, edits: Sequence[CandidateEdit]) -> str:
    """Return the changes for a person to read, and name the files for which there is no room."""
    patch = ""
    for at, edit in enumerate(edits):
        patch += "".join(f"{line}\n" for line in _described(blobs, edit) if line)
        if len(patch) > _MOST_SHOWN:
            rest = listed([one_line(each.path, 200) for each in edits[at:]], 100)
            shown = patch[:_MOST_SHOWN].rpartition("\n")[0]
            return f"{shown}\nNot shown: the rest of {rest}"
    return patch.removesuffix("\n")


def _described(blobs: Path, edit: CandidateEdit) -> Iterator[str]:
    name, versions = one_line(edit.path, 200), (edit.before, edit.after)
    yield f"diff --git a/{name} b/{name}"
    if edit.after is None:
        yield "Not shown: it has no copy" if edit.is_uncopied else "deleted file"
        return
    if edit.after.mode != (edit.before.mode if edit.before else "100644"):
        yield f"new mode {edit.after.mode}{', a link' * (edit.after.mode == _LINK)}"
    try:
        before, after = (TextFile.load(blobs / each.blob).text if each else "" for each in versions)
    except QuireError:
        yield "Not shown: it is not text, or is too large"
    else:
        yield diff(before, after, most=None)


def _present(path: Path) -> bytes | None:
    if path.is_symlink():
        return os.fsencode(path.readlink())
    return path.read_bytes() if path.is_file() else None


async def _merged(runner: Runner, *versions: bytes | None) -> bytes | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in enumerate(versions):
            if content is None:
                return None
            Path(folder, str(name)).write_bytes(content)
        output, launch = bytearray(), git_launch(Path(folder), "merge-file", "-p", "0", "1", "2")
        return bytes(output) if await runner.run(launch, output.extend, ignore) == 0 else None


def _put(path: Path, content: bytes | None, edit: CandidateEdit) -> None:
    mode = edit.after.mode if edit.after else ""
    if content is None or mode == _LINK or path.is_symlink():
        path.unlink(missing_ok=True)
    if content is not None and mode == _LINK:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.fsdecode(content))
    elif content is not None:
        replace_content(path, content)
        if mode != (edit.before.mode if edit.before else "100644"):
            now = stat.S_IMODE(path.stat().st_mode)
            path.chmod(now | (now & 0o444) >> 2 if mode == "100755" else now & ~0o111)
