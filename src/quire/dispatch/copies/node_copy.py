"""Sending a project's source to a node, and bringing back what was done to it there."""

import asyncio
import os
import re
import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from quire.core.errors import QuireError, describe_error
from quire.core.process import Runner, ignore
from quire.core.records import new_id
from quire.core.text import escape_controls, format_list, format_size
from quire.dispatch.copies.holds import CopyHolds, CopyRecord, SentTree
from quire.dispatch.copies.login_shell import LoginShell
from quire.dispatch.copies.merging import MergeResult, ProjectMerge, Recording, is_project_path
from quire.dispatch.copies.remote_folder import FetchedFile, RemoteFolder
from quire.dispatch.copies.source_store import LARGEST_UNTRACKED, SourceCommit, SourceStore
from quire.dispatch.transports import NodeError, NodeUnreachableError, open_transport
from quire.settings.paths import Paths
from quire.settings.schema import Node, Settings
from quire.storage.owners import keep_touching, this_process
from quire.workspace.git import tree_entries
from quire.workspace.undo.build_output import BuildOutput
from quire.workspace.undo.new_paths import path_and_parents

_NO_ROOM = re.compile(r"(?i)quota exceeded|no space left|(echo|printf): I/O error")
"""The last is all that dash says of a write that fails."""
_SECONDS_TO_DIE = 5  # for a worker's commands, once its lease has run out


class NodeCopy:
    """The copies of one project on one node. Its methods raise `QuireError` with the remedy."""

    def __init__(
        self, node: Node, root: Path, paths: Paths, settings: Settings, runner: Runner
    ) -> None:
        self._node = node
        self._transport = open_transport(node, root, runner)
        self._store = SourceStore(paths, root, runner, settings)
        self._holds = CopyHolds(self._store.folder / "copies")
        self._lease = settings.fleet.silence_ms / 1000 + _SECONDS_TO_DIE
        self._shell: LoginShell | None = None
        self._heartbeats: dict[str, asyncio.Task[None]] = {}

    @property
    def has_been_sent(self) -> bool:
        """Whether the node was sent the project before, so that little may have to go."""
        return self._store.has_kept(f"copy-{_plain(self._node.id)}-1")

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Have the calls that are made meanwhile, one after another, share one connection."""
        self._shell = shell = LoginShell(self._transport)
        shell.connect()
        try:
            yield
        finally:
            self._shell = None
            await shell.aclose()

    async def send(
        self, holder: str, *, until_exit: bool = False, on_packed: Callable[[int], object] = ignore
    ) -> SentTree:
        """Bring the first free copy up to date, and hold it for `holder` until `release`.

        The hold outlives Quire, unless it is only `until_exit`, which suits work that ends with
        its lease. `on_packed` is told how many bytes are about to go.
        """
        with self._explained(f"The project was not sent to {self._node.id}."):
            self._store.create()
            copy = self._holds.take(_plain(self._node.id), holder, this_process(), self._lease)
            if until_exit and holder not in self._heartbeats:
                touching = keep_touching(self._holds.path_of(copy.name))
                self._heartbeats[holder] = asyncio.create_task(touching)
            try:
                async with self._open(copy.name) as folder:
                    copy, sent = await self._fill(folder, copy, on_packed)
                self._holds.save(copy if until_exit else replace(copy, owner=""))
                return sent
            except BaseException:
                self._free(copy.name, holder)
                raise

    async def bring_back(
        self,
        sent: SentTree,
        *,
        outputs: Sequence[str] = (),
        record: Recording,
        is_guarded: Callable[[Path], object] = ignore,
    ) -> MergeResult:
        """Merge the copy's changes to source into the project, and fetch the `outputs` (globs).

        All is fetched before anything is written, and that happens inside `record`. A path that
        `is_guarded` is not written. It can be repeated, and then merges only what is new.
        """
        if not (copy := self._holds.held(sent.name, sent.holder)):
            raise QuireError(f"The copy {sent.root} on {self._node.id} has been given up.")
        failure = f"The work has not come back from {self._node.id}, where its copy is {sent.root}."
        with self._explained(failure), self._store.scratch_folder() as staging:
            async with self._open(copy.name) as folder:
                changes = await folder.changes()
                fitting = {each: await self._fitting(folder, sent, each) for each in outputs}
                named = {name for names in fitting.values() for name in names}
                new = [name for name in changes.new if name not in named]
                files, staying = await self._fetch_new_source(folder, copy, new, staging)
                changed = [*changes.modified, *changes.deleted]
                if not (files or changed or outputs or copy.brought or staying != copy.staying):
                    return MergeResult()
                entries = await tree_entries(self._store, sent.tree)
                deleted = set(filter(is_project_path, entries.keys() & changes.deleted))
                by_work = await folder.deleted_by_work() if deleted else set()
                again = entries.keys() & {*changes.modified, *copy.brought}
                asked = set(filter(is_project_path, again | (named - entries.keys()))) - deleted
                files |= await folder.fetch(asked, staging)
                earlier = await folder.older_than_sending((named & files.keys()) - entries.keys())
            merge = ProjectMerge(self._store, self._node.id, copy, entries, is_guarded, earlier)
            left = f"Left on {self._node.id}"
            merge.note(f"{left}, as Quire's own files never come back", _own_files(changed))
            merge.note(f"{left}, as it is no file that can be read", sorted(asked - files.keys()))
            large = [n for n in staying if n not in copy.staying and not (staging / n).exists()]
            merge.note(f"{left}, as a file this large comes back only in `outputs`", large)
            merge.note("Not written by this job, but left by an earlier one", sorted(earlier))
            merge.note("No file fits", [each for each, names in fitting.items() if not names])
            merge.keep(deleted - by_work)
            try:
                await merge.delete(deleted & by_work, record)
                await merge.write(files, named, record)
            finally:
                self._holds.save(replace(copy, brought=merge.brought, staying=staying))
            return merge.result(named & (files.keys() | (entries.keys() - changes.deleted)))

    async def release(self, sent: SentTree) -> None:
        """Let the next job have the copy, which will drop any work that was not brought back."""
        self._free(sent.name, sent.holder)
        with suppress(QuireError, OSError):  # it is tried again the next time
            await self._store.prune()

    def abandon(self, sent: SentTree) -> None:
        """Release a copy in which nothing runs any more. Its next user sets its changes aside."""
        self._free(sent.name, sent.holder, is_abandoned=True)

    def _free(self, name: str, holder: str, *, is_abandoned: bool = False) -> None:
        if heartbeat := self._heartbeats.pop(holder, None):
            heartbeat.cancel()
        self._holds.free(name, holder, is_abandoned=is_abandoned)

    @asynccontextmanager
    async def _open(self, name: str) -> AsyncIterator[RemoteFolder]:
        project = self._store.name_on_nodes(_plain(self._store.project.name))
        shell = self._shell or LoginShell(self._transport)
        try:
            yield RemoteFolder(shell, self._node, project, name)
        finally:
            if shell is not self._shell:
                await shell.aclose()

    @contextmanager
    def _explained(self, failure: str) -> Iterator[None]:
        try:
            yield
        except NodeError as error:
            remedy = ""
            if isinstance(error, NodeUnreachableError):
                remedy = " Try again once the node can be reached."
            elif _NO_ROOM.search(str(error)):
                remedy = (
                    f" The disk or the quota is full. Free some room in {self._node.workdir}, "
                    "or give the node another `workdir`."
                )
            raise type(error)(f"{failure} {error}{remedy}") from None
        except (OSError, QuireError) as error:
            why = describe_error(error).rstrip(".")
            remedy = " Free some room here, and try again." if _NO_ROOM.search(why) else ""
            raise QuireError(f"{failure} On this machine: {why}.{remedy}") from None

    async def _fill(
        self, folder: RemoteFolder, copy: CopyRecord, on_packed: Callable[[int], object]
    ) -> tuple[CopyRecord, SentTree]:
        started = time.time_ns()
        preparing = asyncio.create_task(folder.prepare())
        try:
            commit = await self._store.commit()
            state = await preparing
        finally:
            preparing.cancel()
            await asyncio.gather(preparing, return_exceptions=True)
        notes = []
        if commit.too_large:
            notes.append(
                f"Not sent to {self._node.id}, as untracked and over "
                f"{format_size(LARGEST_UNTRACKED)}: {format_list(commit.too_large, 5)}."
            )
        if copy.is_abandoned and copy.tree and state.is_filled:
            notes += await self._set_aside(folder, copy)
        if copy.is_abandoned:
            copy = self._holds.save(replace(copy, tree="", is_abandoned=False))
        try:
            others = await self._check_out(folder, commit, state.commits, on_packed)
        except NodeError as error:
            if isinstance(error, NodeUnreachableError) or _NO_ROOM.search(str(error)):
                raise
            # Sites purge old files from scratch folders, git's among them.
            others = await self._check_out(folder, commit, None, on_packed)
        self._store.keep(f"copy-{copy.name}", commit.id)
        copy = replace(copy, tree=commit.tree, sent_at=started, brought={})
        with self._store.scratch_folder() as staging:
            strays, staying = await self._fetch_new_source(folder, copy, others, staging)
        await folder.remove(strays)
        note = escape_controls("\n".join(notes))
        sent = SentTree(copy.name, state.root, commit.tree, copy.holder, note)
        return replace(copy, staying=staying), sent

    async def _check_out(
        self,
        folder: RemoteFolder,
        commit: SourceCommit,
        there: list[str] | None,
        on_packed: Callable[[int], object],
    ) -> list[str]:
        with self._store.scratch_folder() as work, (work / "pack").open("w+b") as pack:
            await self._store.write_pack(commit.id, there or (), pack)
            on_packed(pack.tell())
            return await folder.check_out(commit, pack, afresh=there is None)

    async def _set_aside(self, folder: RemoteFolder, copy: CopyRecord) -> list[str]:
        """Save the source that an earlier holder changed and never fetched, and say where."""
        changes = await folder.changes()
        place = self._store.paths.set_aside / f"{copy.name}-{new_id()}"
        with self._store.scratch_folder() as staging:
            files, _ = await self._fetch_new_source(folder, copy, changes.new, staging)
            files |= await folder.fetch(list(filter(is_project_path, changes.modified)), staging)
            known = await tree_entries(self._store, copy.tree) | copy.brought if files else {}
            names = sorted(name for name, file in files.items() if file.entry != known.get(name))
            for name in names:
                (place / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(files[name].place, place / name)
        said = f"Work that was cut short on {self._node.id} had changed {format_list(names, 5)}"
        return [f"{said}. That is saved under {place}."] if names else []

    async def _fitting(self, folder: RemoteFolder, sent: SentTree, pattern: str) -> list[str]:
        for root in (sent.root, self._store.root):
            pattern = pattern.removeprefix(f"{root}/")
        pattern = os.path.normpath(pattern).replace("\0", "")
        if pattern != "." and not is_project_path(pattern):
            return []
        names = await folder.fitting("**" if pattern == "." else pattern)
        return [n for n in names if is_project_path(n) and not self._store.secret_rules(n)]

    async def _fetch_new_source(
        self, folder: RemoteFolder, copy: CopyRecord, new: Collection[str], staging: Path
    ) -> tuple[dict[str, FetchedFile], tuple[str, ...]]:
        """Fetch the new files that are source, and name those that need not be fetched again.

        Build output is told by its names where it can be, and else by how its files start.
        """
        store = self._store
        staying = set(copy.staying).intersection(new)
        names = [n for n in new if n not in staying and is_project_path(n)]
        by_name = BuildOutput(staging)
        names = [n for n in names if not (by_name.top_of(n) or store.secret_rules(n))]
        files: dict[str, FetchedFile] = {}
        if names:
            around = (name.rstrip("/") for name in (*new, *await folder.ignored()))
            known = {each for name in around for each in path_and_parents(name)}
            known.update(await tree_entries(store, copy.tree))
            built = await asyncio.to_thread(BuildOutput(staging, known).tops, names)
            names = [name for name in names if name not in built]
            asked = set(names) - await store.classifier().ignored(names, set(names))
            files = await folder.fetch(asked, staging, LARGEST_UNTRACKED)
            built = await asyncio.to_thread(BuildOutput(staging, known).tops, files)
            files = {name: file for name, file in files.items() if name not in built}
            staying |= asked - files.keys()
        return files, tuple(sorted(staying))


def _plain(name: str) -> str:
    """Return a name that needs no quotes in a shell, a Makefile or a git ref."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:60] or "project"


def _own_files(names: Sequence[str]) -> list[str]:
    return [name for name in names if not is_project_path(name)]
