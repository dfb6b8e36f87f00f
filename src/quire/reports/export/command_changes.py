"""What each command of a session changed, read from undo's records. It is bounded and redacted."""

import asyncio
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from io import BytesIO
from itertools import groupby, islice
from pathlib import Path, PurePath

from quire.core.errors import QuireError, describe_error
from quire.core.records import Record
from quire.core.text import KB, format_count, format_list
from quire.core.work import ParentSpan
from quire.safety.paths import PathPolicy, path_rules
from quire.settings.paths import Paths
from quire.settings.safety_file import load_safety_files
from quire.settings.schema import UndoSettings
from quire.workspace.editing import diff
from quire.workspace.processes import Processes
from quire.workspace.secrets.files import is_secret_file, secrets_in_file
from quire.workspace.secrets.redactor import Redactor
from quire.workspace.undo.build_files import BuildFolders
from quire.workspace.undo.changes import ChangeEvent, Changes, PathChange, net_changes, turn_events
from quire.workspace.undo.history import close_log, family_saves
from quire.workspace.undo.log import Saved, TurnLog, read_logs
from quire.workspace.undo.report import change_lines
from quire.workspace.undo.sources import source_changes, store_content
from quire.workspace.undo.store import UndoStore
from quire.workspace.undo.versions import ABSENT, FileVersion

_MAX_FILES = 20
_MAX_FILE_SIZE = 256 * KB
_MAX_FILE_DIFF = 16 * KB
_MAX_COMMAND_DIFF = 48 * KB
_MAX_NOTES = 30


class FileDiff(Record, frozen=True):
    """The hunks of one file. `heading` names it, and says what happened to it."""

    heading: str
    hunks: str


class CommandChanges(Record, frozen=True):
    """What one command changed. `notes` tell, a line each, of all that is not among the `diffs`."""

    diffs: tuple[FileDiff, ...] = ()
    notes: tuple[str, ...] = ()


def read_command_changes(
    paths: Paths, spans: Collection[ParentSpan], redactor: Redactor
) -> dict[ParentSpan, CommandChanges]:
    """Return the changes of each span whose turn undo still has."""
    with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
        return thread.submit(asyncio.run, _read_stores(paths, spans, redactor)).result()


async def _read_stores(
    paths: Paths, spans: Collection[ParentSpan], redactor: Redactor
) -> dict[ParentSpan, CommandChanges]:
    """Look in each store that has one of the turns, since a session's project may have changed."""
    turns = {span.turn for span in spans}
    logs = paths.snapshots.glob("*/turns/*.jsonl")
    found: dict[ParentSpan, CommandChanges] = {}
    for folder in {log.parent.parent for log in logs if log.stem.rpartition("-")[2] in turns}:
        root = paths.project_with_id(folder.name)
        try:
            if not (root and root.is_dir()):
                raise QuireError("its project is no longer here")
            async with aclosing(Processes(root)) as runner:
                store = UndoStore(paths, root, runner, UndoSettings())
                found |= await _ChangeReader(store, redactor).read(spans)
        except (QuireError, OSError) as error:
            note = f"What this command changed cannot be shown: {describe_error(error)}"
            found = dict.fromkeys(spans, CommandChanges(notes=(note,))) | found
    return found


class _ChangeReader:
    """A reader of the changes in one project's store."""

    def __init__(self, store: UndoStore, redactor: Redactor) -> None:
        self._store = store
        self._redactor = redactor
        self._logs = read_logs(store)
        self._builds = BuildFolders(str(store.root))
        self._saves: dict[str, Saved] = {}
        self._secret_contents: set[str] = set()
        self._renamed_secrets: set[str] = set()
        files = load_safety_files(store.paths, store.root)
        rules = path_rules(store.root, Path.home().resolve(), store.paths, files)
        # A file that is hidden for its content counts as hidden, since it may once have been.
        self._policy = PathPolicy(rules, opened=lambda: [str(store.root)])

    async def read(self, spans: Collection[ParentSpan]) -> dict[ParentSpan, CommandChanges]:
        found = {}
        for log in self._logs:
            if own := [span for span in spans if span.turn == log.header.id]:
                changes = await self._changes_by_span(log)
                for span in own:
                    found[span] = await self._describe(changes.get(span.span, {}))
        return found

    async def _changes_by_span(self, log: TurnLog) -> dict[int, Changes]:
        if not (log.has_ended or log.is_running):
            await close_log(self._store, log)
        self._saves = family_saves(log, self._logs)
        events = sorted(await turn_events(self._store, log, self._logs), key=lambda e: e.span)
        await self._learn_secrets(events)
        return {span: net_changes(own) for span, own in groupby(events, lambda e: e.span)}

    async def _learn_secrets(self, events: list[ChangeEvent]) -> None:
        """Note what hidden files have held, which a command may have moved to other files."""
        hidden = [(event.path, event.change) for event in events if self._is_hidden(event.path)]
        files = {(c.before.inode, c.before.mtime) for _, c in hidden if c.before.inode}
        self._renamed_secrets.update(
            e.path for e in events if (e.change.after.inode, e.change.after.mtime) in files
        )
        for path, change in hidden:
            names = self._contents(path, change, {})
            self._secret_contents.update(filter(None, names))
            for text in (await self._read_texts(names)).values():
                self._redactor.add(secrets_in_file(Path(path).name, text))

    async def _describe(self, changes: Changes) -> CommandChanges:
        sources = await source_changes(self._store, changes)
        built = {p for p, change in changes.items() if self._is_built(p, change, p in sources)}
        others = {path: change for path, change in changes.items() if path not in built}
        hidden = [path for path in others if self._is_hidden(path)]
        shown = {p: c for p, c in sources.items() if p in others and p not in hidden}
        diffs, notes = await self._diffs(dict(islice(shown.items(), _MAX_FILES)), changes)
        folders = {str(above) for path in changes for above in PurePath(path).parents}
        rest = {p: c for p, c in others.items() if not (p in diffs or p in folders)}
        listed = change_lines(rest, reverse=False, sizes=True)
        if (excess := len(listed) - _MAX_NOTES) > 0:
            listed[_MAX_NOTES:] = [f"and {excess:,} more"]
        if count := sum(not changes[path].is_folder for path in built):
            listed.append(f"Build output: {format_count(count, 'file')}")
        if hidden:
            notes.append(f"Not shown, as it may hold secrets: {format_list(hidden, 5)}")
        if shared := [path for path, change in others.items() if change.shared]:
            notes.append(f"May also hold changes by someone else: {format_list(shared, 5)}")
        return CommandChanges(tuple(dict.fromkeys(diffs.values())), (*listed, *notes))

    async def _diffs(self, shown: Changes, every: Changes) -> tuple[dict[str, FileDiff], list[str]]:
        """Return the diff of each text file that fits, and a note of those that have no copy."""
        moved = {change.after.inode: path for path, change in every.items()}
        contents = {path: self._contents(path, change, moved) for path, change in shown.items()}
        texts = await self._read_texts(name for pair in contents.values() for name in pair)
        diffs = _renames(contents)
        lost = []
        room = _MAX_COMMAND_DIFF
        for path, names in contents.items():
            if path in diffs:
                continue
            if not all(name in texts for name in names):
                lost += [path] if _is_small_file(shown[path]) else []
            elif room > 0 and self._secret_contents.isdisjoint(names):
                before, after = (texts[name] for name in names)
                is_text = "\0" not in before + after
                if hunks := is_text and diff(self._redactor(before), self._redactor(after), None):
                    (heading,) = change_lines({path: shown[path]}, reverse=False)
                    hunks = _cut(hunks)
                    room -= len(hunks)
                    diffs[path] = FileDiff(" ".join(heading.split(maxsplit=1)), hunks)
        note = f"Not shown, as undo's copy was pruned or never kept: {format_list(lost, 5)}"
        return diffs, [note] if lost else []

    def _contents(self, path: str, change: PathChange, moved: dict[int, str]) -> list[str | None]:
        """Name the objects from before and after a change: "" for no file, None for no copy."""

        def name(version: FileVersion) -> str | None:
            if version.kind != "file" or version.size > _MAX_FILE_SIZE:
                return "" if version == ABSENT else None
            places = [path, moved.get(version.inode, path)]
            return store_content(self._store, version, self._saves, places)

        return [name(change.before), name(change.after)]

    async def _read_texts(self, names: Iterable[str | None]) -> dict[str | None, str]:
        """Read the objects that are there. One that is too large reads as binary."""
        texts: dict[str | None, str] = {"": ""}
        if given := "".join(f"{name}\n" for name in names if name):
            output = BytesIO(await self._store.output("cat-file", "--batch", stdin=given.encode()))
            for name, _, *size in map(bytes.split, output):
                if size:
                    data = output.read(int(size[0]) + 1)[:-1]
                    is_small = len(data) <= _MAX_FILE_SIZE
                    texts[name.decode()] = data.decode("utf-8-sig", "replace") if is_small else "\0"
        return texts

    def _is_hidden(self, path: str) -> bool:
        place = self._store.root / path
        is_secret = is_secret_file(place.name) or path in self._renamed_secrets
        return is_secret or self._policy.is_hidden(place)

    def _is_built(self, path: str, change: PathChange, is_source: bool) -> bool:
        """Tell whether a path is a compiler's, or is in a build folder and was not source."""
        is_product = bool(change.before.product or change.after.product)
        inside = f"{path}/" if change.is_folder else path
        was_source = is_source and change.before != ABSENT
        return is_product or (self._builds.contains(inside) and not was_source)


def _renames(contents: dict[str, list[str | None]]) -> dict[str, FileDiff]:
    """Give one heading to each deleted file and the created one that has its content."""
    deleted = {old: path for path, (old, new) in contents.items() if old and new == ""}
    found = {}
    for path, (old, new) in contents.items():
        if old == "" and new and (source := deleted.pop(new, None)):
            found[source] = found[path] = FileDiff(f"renamed {source} to {path}", "")
    return found


def _is_small_file(change: PathChange) -> bool:
    versions = change.before, change.after
    return all(v.kind in ("file", "absent") and v.size <= _MAX_FILE_SIZE for v in versions)


def _cut(hunks: str) -> str:
    """Keep the whole lines that fit, and say how many are left out."""
    if len(hunks) <= _MAX_FILE_DIFF:
        return hunks
    kept = hunks[:_MAX_FILE_DIFF].rpartition("\n")[0]
    left_out = hunks.count("\n") - kept.count("\n")
    return f"{kept}\nNot shown: {format_count(left_out, 'more line')}"
