"""The commits that go to a node, which are made in a git store of Quire's own.

The project's repository is only read, and none of its history goes.
"""

import asyncio
import os
import shutil
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from quire.agent.safety_rules import SafetyRules
from quire.core.errors import QuireError
from quire.core.process import Runner, ignore
from quire.core.records import Record, new_id
from quire.core.text import MB, format_size, one_line
from quire.safety.paths import SECRET, PathPolicy, PathRule
from quire.settings.paths import PROJECT_FOLDER, WORKTREES, Paths
from quire.settings.schema import Settings
from quire.storage.saving import file_lock, save_atomically
from quire.workspace.files import digest, real_path
from quire.workspace.git import (
    filterless_launch,
    git_fields,
    git_launch,
    git_output,
    split_fields,
    tree_entries,
)
from quire.workspace.undo.new_paths import NewPathClassifier
from quire.workspace.undo.store import UndoStore, UndoStoreError

LARGEST_UNTRACKED = 20 * MB
"""A larger file that git does not track is taken for data, which travels only by name."""

_MOST_UNTRACKED = 1_000 * MB
_MIN_FILES_TO_PACK = 500
_UNUSED_SECONDS = 7 * 24 * 3600
_COMMIT = "tree {}\n{}author Quire <> 0 +0000\ncommitter Quire <> 0 +0000\n\n{}\n"


class SourceCommit(Record, frozen=True):
    """The source as it is now, and the commit that stands for the project's `head`."""

    id: str
    tree: str
    head: str
    too_large: list[str]


class SourceStore(UndoStore):
    """The store of what a project's nodes were sent. A candidate's worktree uses its project's."""

    def __init__(self, paths: Paths, root: Path, runner: Runner, settings: Settings) -> None:
        super().__init__(paths, root, runner, settings.undo)
        self.project = Path(str(root).partition(f"/{PROJECT_FOLDER}/{WORKTREES}/")[0])
        self.folder = (paths.node_copies / paths.id_of(self.project)).resolve()
        self._readable = settings.sandbox.readable
        self._rules = SafetyRules(root, paths, settings.sandbox, ignore, self.project)

    @cached_property
    def policy(self) -> PathPolicy:
        if broken := [file.path for file in self._rules.files if file.unreadable]:
            raise QuireError(f"{broken[0]} cannot be read, so secrets cannot be told. Correct it.")
        return self._rules.paths

    @cached_property
    def _secrets(self) -> PathPolicy:
        return self.policy.with_rules(rule for rule in self.policy.rules if rule.key == SECRET)

    def secret_rules(self, name: str) -> list[PathRule]:
        path = f"{self.root}/{name}"
        return [rule for rule in self._secrets.fitting(path) if self._secrets.holds(rule, path)]

    def classifier(self) -> NewPathClassifier:
        (classifier := NewPathClassifier(self)).forget()
        return classifier

    def name_on_nodes(self, fresh: str) -> str:
        """Return the name of the project's folder on nodes, which no other machine's has."""
        with file_lock(path := self.folder / "name"):
            if not path.exists():
                save_atomically(path, f"{fresh}-{new_id()}".encode())
        return path.read_text()

    async def commit(self) -> SourceCommit:
        """Commit the source files. Only those that have changed since the last time are read."""
        self._rules.forget()
        for name in ("policy", "_secrets"):
            vars(self).pop(name, None)
        # What has been let through is not judged again, unless the rules change.
        key = "index-" + digest(ascii((self.root, self._secrets.rules, self._readable)).encode())
        try:
            return await self._commit(key)
        except UndoStoreError:  # a file went while git read it, or a loss of power did harm
            self.drop_damaged_objects()
            for path in self.folder.glob(f"{key}*"):
                path.unlink(missing_ok=True)
            return await self._commit(key)

    async def _commit(self, key: str) -> SourceCommit:
        with self.scratch_folder() as work:
            with suppress(FileNotFoundError):  # with its time, by which git judges what to trust
                shutil.copy2(self.folder / key, work / "index")
            (tracked, too_large), head = await asyncio.gather(
                self._update(work / "index"),
                git_fields(self.runner, self.root, "log", "-1", "-z", "--format=%H"),
            )
            tree = (await self.output("write-tree", index=work / "index")).decode().strip()
            shutil.copy2(work / "index", work / "saved")
            base = await self._head_commit(key, head[0], tree, tracked, work) if head else None
            commit = await self._write_commit(tree, "The source as it was sent", base)
            self.keep(key, commit)
            (work / "saved").replace(self.folder / key)
        return SourceCommit(commit, tree, base or commit, too_large)

    def keep(self, name: str, commit: str) -> None:
        """Keep a commit from being pruned, in place of the one that had this name."""
        save_atomically(self.folder / "refs" / name, f"{commit}\n".encode(), sync=False)

    def has_kept(self, name: str) -> bool:
        return (self.folder / "refs" / name).exists()

    async def write_pack(self, commit: str, there: Iterable[str], file: BinaryIO) -> None:
        """Write what a store needs for a commit, if it has the commits that are `there`."""
        asked = "".join(f"{each}\n" for each in there).encode()
        known = await self.output("rev-list", "--ignore-missing", "--stdin", stdin=asked)
        wanted = b"\n^".join([commit.encode(), *known.split()]) + b"\n"
        packing = "pack-objects", "-q", "--revs", "--thin", "--shallow", "--stdout"
        launch = git_launch(self.folder, "--git-dir=.", "-c", "pack.compression=1", *packing)
        faults: list[OSError] = []
        said = bytearray()

        def write(chunk: bytes) -> None:
            try:
                file.write(chunk)
            except OSError as error:
                faults.append(error)

        if await self.runner.run(replace(launch, stdin=wanted, timeout=None), write, said.extend):
            why = one_line(said.decode(errors="replace"), 300)
            raise QuireError(f"git failed in {self.folder}: {why}")
        if faults:
            raise faults[0]

    async def prune(self) -> None:
        """Delete what has not been used for a week, and what a killed Quire was fetching."""
        for path in self.folder.glob("work/*"):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(path)
        for path in self.folder.glob("refs/index-*"):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                for each in (*self.folder.glob(f"{path.name}*"), path):
                    each.unlink()
        await self.output("-c", "gc.autoDetach=false", "-c", "gc.packRefs=false", "gc", "--auto")

    async def _update(self, index: Path) -> tuple[set[str], list[str]]:
        """Bring an index up to date. Return what git tracks, and what is too large to go."""
        classifier = self.classifier()
        (tracked, present), known, changed = await asyncio.gather(
            self._list(""),
            self.fields("ls-files", "-z", index=index),
            self.fields("diff-files", "--name-only", "-z", index=index),
        )
        wanted = tracked | present
        new = {name for name in wanted.difference(known) if not classifier.is_own(name)}
        new -= (await classifier.built(new - tracked)).keys()
        sizes = await asyncio.to_thread(self._sizes, new | wanted.intersection(changed))
        for name in await self._hidden(sizes):
            del sizes[name]
        untracked = {name: size for name, size in sizes.items() if name not in tracked}
        too_large = {name for name, size in untracked.items() if size > LARGEST_UNTRACKED}
        _refuse_bulk({name: size for name, size in untracked.items() if name not in too_large})
        added = sizes.keys() - too_large
        if gone := {*changed, *set(known) - wanted} - added:
            removing = "update-index", "--force-remove", "-z", "--stdin"
            await self.fields(*removing, index=index, given=gone)
        if added:
            packed = ("-c", "core.bigFileThreshold=1") * (len(added) >= _MIN_FILES_TO_PACK)
            adding = "update-index", "--add", "--remove", "--replace", "-z", "--stdin"
            await self.fields(*packed, *adding, index=index, given=sorted(added))
        return tracked, sorted(too_large)

    async def _list(self, folder: str) -> tuple[set[str], set[str]]:
        """List the files that git tracks, and those that it does not ignore, in submodules too."""
        others = "ls-files", "--others", "--exclude-standard", "-z"
        place = self.root / folder
        listed = await asyncio.gather(
            git_fields(self.runner, place, "ls-files", "-z"),
            git_fields(self.runner, place, *others) if folder else self.fields(*others),
        )
        tracked, present = ({folder + name for name in names} for names in listed)
        inner = {name for name in present if name.endswith("/")}
        if folder:  # where the submodules are among the tracked
            inner |= {f"{n}/" for n in tracked if os.path.lexists(f"{self.root}/{n}/.git")}
        for name in inner:
            present.discard(name)
            tracked.discard(name[:-1])
            if real_path(self.root / name) == self.root / name:
                inner_tracked, inner_present = await self._list(name)
                tracked |= inner_tracked
                present |= inner_present
        return tracked, present

    def _sizes(self, names: Collection[str]) -> dict[str, int]:
        """Return the size of each that is a link or a readable file, and is not beyond a link."""
        folders = {name.rpartition("/")[0] for name in names}
        real = {each for each in folders if real_path(self.root / each) == self.root / each}
        sizes = {}
        for name in (name for name in names if name.rpartition("/")[0] in real):
            with suppress(OSError):
                status = os.lstat(path := f"{self.root}/{name}")
                is_file = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
                if is_file or stat.S_ISLNK(status.st_mode):
                    sizes[name] = status.st_size
        return sizes

    async def _hidden(self, names: Iterable[str]) -> set[str]:
        """Choose what the sandbox hides. It spares a test's key, which is just as git has it."""
        rules = {name: found for name in names if (found := self.secret_rules(name))}
        doubtful = {
            name
            for name, found in rules.items()
            if all(rule.mask in ("untracked", "content") for rule in found)
        }
        if doubtful:
            listed = await self._ask_project("ls-files", "-z", "-t", "--cached", "--modified")
            rows = split_fields(listed)
            doubtful &= {row[2:] for row in rows} - {row[2:] for row in rows if row[0] != "H"}
        return rules.keys() - doubtful

    async def _head_commit(
        self, key: str, head: str, tree: str, tracked: set[str], work: Path
    ) -> str:
        """Commit the tree with the uncommitted changes taken out, once for each `head`."""
        with suppress(FileNotFoundError):
            known, commit = (self.folder / f"{key}.head").read_text().split()
            if known == head:
                return commit
        entries = await tree_entries(self, tree)
        comparing = "diff-index", "-z", "--relative", "--ignore-submodules", head
        raw = split_fields(await self._ask_project(*comparing))
        removed = entries.keys() - tracked
        earlier = {}
        for about, name in zip(raw[::2], raw[1::2], strict=True):
            mode, _, blob, *_ = about[1:].split()
            rules = self._secrets.fitting(f"{self.root}/{name}")
            if not int(mode):
                removed.add(name)
            elif entries.get(name) != f"{mode} {blob}" and all(r.mask == "closed" for r in rules):
                earlier[name] = mode, blob
        copied = await self._copy_blobs({blob for _, blob in earlier.values()})
        rows = [f"0 {'0' * 40}\t{name}" for name in removed]
        rows += (
            f"{mode} {copied[b]}\t{name}" for name, (mode, b) in earlier.items() if b in copied
        )
        await self.fields("update-index", "-z", "--index-info", index=work / "index", given=rows)
        base = (await self.output("write-tree", index=work / "index")).decode().strip()
        commit = await self._write_commit(base, f"A copy of {head}, without its history")
        save_atomically(self.folder / f"{key}.head", f"{head} {commit}".encode())
        return commit

    async def _copy_blobs(self, blobs: Collection[str]) -> dict[str, str]:
        """Copy those of the project's blobs that are at hand and small, and give their ids here."""
        if not blobs:
            return {}
        listed = await self._ask_project("cat-file", "--batch-check", given=blobs)
        rows = (line.split() for line in listed.decode().splitlines())
        sizes = {row[0]: int(row[2]) for row in rows if row[1] == "blob"}
        sizes = {blob: size for blob, size in sizes.items() if size <= LARGEST_UNTRACKED}
        data = await self._ask_project("cat-file", "--batch", given=sizes)
        copied = {}
        end = -1
        for blob, size in sizes.items():
            start = data.index(b"\n", end + 1) + 1
            copied[blob] = self.write_object(data[start : (end := start + size)])
        return copied

    async def _ask_project(self, *arguments: str, given: Iterable[str] = ()) -> bytes:
        """Run git in the project, which need not be a repository."""
        launch = await filterless_launch(self.runner, self.root, *arguments)
        stdin = "".join(f"{line}\n" for line in given).encode()
        return await git_output(self.runner, replace(launch, stdin=stdin, timeout=None), 128)

    async def _write_commit(self, tree: str, message: str, parent: str | None = None) -> str:
        text = _COMMIT.format(tree, f"parent {parent}\n" if parent else "", message)
        writing = "hash-object", "-t", "commit", "-w", "--stdin"
        return (await self.output(*writing, stdin=text.encode())).decode().strip()


def _refuse_bulk(sizes: dict[str, int]) -> None:
    if (total := sum(sizes.values())) > _MOST_UNTRACKED:
        tops = Counter[str]()
        for name, size in sizes.items():
            tops[name.partition("/")[0]] += size
        raise QuireError(
            f"The project has {format_size(total)} of new files that git neither tracks nor "
            f"ignores, most of it in {tops.most_common(1)[0][0]}. Name what is data in .gitignore, "
            "or `git add` what the node needs."
        )
