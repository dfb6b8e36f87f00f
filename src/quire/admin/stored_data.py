"""Finding and removing what Quire has stored, apart from other files that share its folders."""

import os
import re
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, get_args

from quire.core.errors import UsageError
from quire.core.process import ignore
from quire.core.records import Record
from quire.core.text import format_list
from quire.ledger.store import LEDGER_NAME, WORKERS_FOLDER
from quire.models.embedded.catalog import EMBEDDED_MODELS
from quire.settings import safety_file
from quire.settings.paths import Paths
from quire.storage.writer_lock import LINK_NAME, LockedError, WriterLock
from quire.workspace.undo.pruning import delete_store, folders_outside

Category = Literal["state", "data", "cache", "auth", "config"]

_UNDO = "snapshots for undo"
_HASH = "[0-9a-f]{16}"
_RUN = r"[a-z0-9]{12}\.json"
_SET_ASIDE = r"([\w-]+-\d+-)?[a-z0-9]{8}"
_FLEET = "fleet-[0-9a-f]{12}"
_OF_SANDBOXES = r"(masks|hosts)-\w{8}|launchers"
_BUILD_CACHES = (
    "(s?ccache|(pip|uv|triton|cupy)_cache)_dir|go(mod)?cache|npm_config_cache|cuda_cache_path"
)


class DataLocation(Record, frozen=True):
    """A file of Quire's or, with `patterns`, a folder in which only matching names are Quire's.

    `patterns` has one for each level. A file must also begin with `prefix`, if that is set. A
    folder that holds a file which fits the glob `marker` is Quire's, whatever its name. If the
    location is `recursive`, other folders are searched in the same way.
    """

    category: Category
    description: str
    path: Path
    patterns: tuple[str, ...] = ()
    prefix: bytes = b""
    marker: str = ""
    recursive: bool = False


class LocationContents(Record, frozen=True):
    """What one location holds: Quire's own `items`, of `size` bytes, and `others` that stay."""

    location: DataLocation
    items: tuple[Path, ...]
    others: tuple[Path, ...]
    size: int


def _data_locations(paths: Paths) -> list[DataLocation]:
    """List every place that Quire stores to or reads from."""
    models = rf"\.lock|({'|'.join(map(re.escape, EMBEDDED_MODELS))})\.(gguf|partial)"
    days = r"\d{4}-\d\d-\d\d\.jsonl"
    folder = paths.config
    state, data, cache, auth, config = (partial(DataLocation, each) for each in get_args(Category))
    return [
        state("sessions", paths.sessions, (f"{_HASH}|{WORKERS_FOLDER}", "[a-z0-9]{8}")),
        state("places of projects", paths.projects),
        state("images and long results", paths.blobs, (rf"{_HASH}\.\w+",)),
        state("audit log", paths.audit, (days,), b'{"kind":"tool_call"'),
        state(_UNDO, paths.snapshots, (_HASH,)),
        state("typed messages", paths.state / "history", (rf"{_HASH}\.jsonl",)),
        state("receipts", paths.receipts, (_RUN,)),
        state("runs without a receipt yet", paths.running, (_RUN,)),
        state("receipts of commits", paths.commit_receipts, (r"[0-9a-f]{64}\.json",)),
        state("batches of workers", paths.batches, (r"[a-z0-9]{8}\.json",)),
        state("jobs of served models", paths.served_models, (rf"{_HASH}\.json|quire-serve-\w+",)),
        state("batch jobs", paths.batch_jobs, ("[a-z0-9]{8}",)),
        state("workers' changes that are kept on nodes", paths.node_work, (_RUN,)),
        state("source that was sent to nodes", paths.node_copies, (_HASH,)),
        state("slots of workers", paths.admission),
        state("checks of nodes", paths.preflights),
        state("runs of fleets", paths.fleet_runs, (_FLEET,)),
        state("logs of code steps", paths.code_steps, (_FLEET,)),
        state("verdicts on write boundaries", paths.write_boundaries, (_FLEET,)),
        state("files set aside by a rollback or a merge", paths.set_aside, (_SET_ASIDE,)),
        state("index of runs", paths.run_index),
        state("trace", paths.trace),
        state(
            "embedded servers and their users",
            paths.state / "embedded-servers",
            (rf"{_HASH}(-.+@.+|\.lock)",),
        ),
        state("git hooks", paths.git_hooks, (_HASH,)),
        state("outcomes of memory steps", paths.memory_steps.parent, (r"steps\.jsonl(\.1)?",)),
        state("answers about other agents", paths.interop),
        data("results of evals", paths.evals, (r"(eval|trial)-\d{8}-\d{6}-\w{4}(\.json)?",)),
        data("Quire as installed for nodes", paths.node_install, ("bin|installs",)),
        data("lessons", paths.lessons.parent, (r"records\.json",)),
        data("evidence bundles", paths.evidence, (r"(run|session)-[a-z0-9]{8,12}",)),
        cache("code indexes", paths.cache / "index", (rf"{_HASH}\.sqlite(-journal)?",)),
        cache("build caches", paths.build_cache, (rf"{_HASH}|{_OF_SANDBOXES}|{_BUILD_CACHES}",)),
        cache("embedded models", paths.models, (models,)),
        cache("probes of servers", paths.cache / "servers", (rf"{_HASH}\.json",)),
        auth("keys", paths.credentials),
        auth("signing key", paths.signing_key.parent, (r"signing\.json",)),
        config("trusted signers", paths.signers),
        config("settings", paths.settings),
        config("parsed settings and prices", paths.start_cache, (rf"{_HASH}\.json",)),
        config("safety rules", folder / safety_file.NAME),
        config("recipes", folder / "agents", (r".+\.md",)),
        config("MCP servers", folder / "mcp.json"),
        config("hooks", folder / "hooks.yaml"),
        config("your handbook", folder / "AGENTS.md"),
        config("your profile", folder / "profile.yaml"),
        config("skills", folder / "skills", (r"SKILL\.md",), marker="SKILL.md", recursive=True),
        config("index of skills", folder / "skill-marketplace.json"),
        config("prompts", folder / "prompts", (r".+\.[mM][dD]",), recursive=True),
        config("extensions", folder / "extensions", (r"state\.json",), marker="*-extension.*"),
        config("model catalog", folder / "model-catalog.d", (r".+\.ya?ml",)),
        config("trust and approvals", folder / "projects", (rf"{_HASH}\.json",)),
    ]


def find_stored_data(paths: Paths, categories: Collection[Category]) -> list[LocationContents]:
    """Find what is stored in these categories. Nothing is changed, and no link is followed."""
    found = []
    for location in _data_locations(paths):
        if location.category in categories and os.path.lexists(location.path):
            entries = list(_classify(location, location.path, location.patterns))
            items = tuple(path for path, is_own in entries if is_own)
            others = tuple(path for path, is_own in entries if not is_own)
            if items or others or location.patterns:
                stores = (i for i in items if location.description == _UNDO and not i.is_symlink())
                outside = [each for store in stores for each in folders_outside(paths, store)]
                size = sum(map(_total_size, (*items, *outside)))
                found.append(LocationContents(location, items, others, size))
    return found


def remove_stored_data(paths: Paths, found: Sequence[LocationContents]) -> None:
    """Remove the items, and then the folders of their locations that are empty."""
    for store in (
        item for each in found if each.location.description == _UNDO for item in each.items
    ):
        delete_store(paths, store)  # while it is still known where its project is
    for each in found:
        for item in each.items:
            _remove_tree(item)
            for folder in item.parents[: len(item.relative_to(each.location.path).parts)]:
                with suppress(OSError):
                    folder.rmdir()
        if not each.items and each.location.patterns:
            with suppress(OSError):
                each.location.path.rmdir()


def remove_empty_roots(paths: Paths) -> None:
    """Remove the four folders where they are empty and have the names that Quire gave them."""
    for root, name in zip(paths.roots, paths.__struct_fields__, strict=True):
        for folder, expected in ((root, ("quire", name)), (root.parent, ("quire",))):
            if folder.name in expected:
                with suppress(OSError):
                    folder.rmdir()


def require_no_open_session(paths: Paths) -> None:
    """Raise if any Quire, on this machine or another, has a session open."""
    for ledger in paths.sessions.glob(f"*/*/{LEDGER_NAME}"):
        if not ledger.with_name(LINK_NAME).is_symlink():
            continue
        try:
            WriterLock(ledger).close()
        except LockedError as error:
            raise UsageError(
                f"Session {ledger.parent.name} is open (host:process {error.owner}), so nothing "
                f"was changed. Close it and try again; if it has ended, delete {error.link}."
            ) from None


def require_no_open_job(paths: Paths) -> None:
    """Raise if a batch job may still run or has results, which need its record to come back."""
    from quire.dispatch.batch_jobs.records import BatchJobStore

    if jobs := [each.id for each in BatchJobStore(paths).read_all(ignore) if each.is_open]:
        raise UsageError(
            f"These batch jobs are on a cluster, or have results there: {format_list(jobs, 5)}. "
            "Nothing was changed. Cancel, fetch or drop them with `quire jobs`, and try again."
        )


def _classify(
    location: DataLocation, path: Path, patterns: tuple[str, ...]
) -> Iterator[tuple[Path, bool]]:
    """Yield each file or folder at or under `path`, with whether it is Quire's."""
    if not patterns:
        yield path, not location.prefix or _starts_with(path, location.prefix)
    elif not _is_folder(path):
        yield path, False
    else:
        for child in sorted(path.iterdir()):
            if re.fullmatch(patterns[0], child.name):
                yield from _classify(location, child, patterns[1:])
            elif location.marker and any(child.glob(location.marker)):
                yield child, True
            elif location.recursive:
                yield from _classify(location, child, patterns)
            else:
                yield child, False


def _starts_with(path: Path, prefix: bytes) -> bool:
    if not stat.S_ISREG(path.lstat().st_mode):
        return False
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _total_size(path: Path) -> int:
    try:
        return sum(map(_total_size, path.iterdir())) if _is_folder(path) else path.lstat().st_size
    except OSError:  # an open session may remove a file at any time
        return 0


def _remove_tree(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for folder, _, _ in os.walk(path):  # Go makes the folders of its cache read-only
        Path(folder).chmod(stat.S_IRWXU)
    shutil.rmtree(path)
