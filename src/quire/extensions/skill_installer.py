"""Installing and updating skills, from a path, a git URL or an index, with pinned hashes."""

import hashlib
import os
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from quire.core.errors import QuireError, UsageError
from quire.core.process import Launch, Runner
from quire.core.records import Record, now, to_json
from quire.core.text import one_line
from quire.extensions.packages import copy_folder, list_plain_files
from quire.extensions.skills import INSTALL_RECORD, NAME, Skill, read_skill
from quire.settings.paths import Paths
from quire.storage.reading import parse_json, read_stored
from quire.workspace.capture import OutputCapture

FORMAT_VERSION = 1

_CLONE_SECONDS = 300
_GIT_URL = re.compile(r"\w[\w+]*://|[\w.-]+@[\w.-]+:")
_TREE_PAGE = re.compile(r"(https://[^/]+/[^/]+/[^/]+)/(?:tree|blob)/([^/]+)/?(.*?)(?:/?SKILL\.md)?")


class SkillListing(Record, frozen=True):
    """A skill in the index."""

    name: str
    source_url: str
    description: str = ""
    sha256: str | None = None


class _Index(Record, frozen=True):
    skills: list[SkillListing]


class InstallRecord(Record, frozen=True):
    """The source of an installed skill, and the digest that its files had then.

    One that `is_pinned` was installed by its digest, and an update must have the same.
    """

    version: int
    source: str
    installed_at: str
    sha256: str
    is_pinned: bool = False


def read_index(paths: Paths) -> list[SkillListing]:
    """Read the index of skills, if there is one. A relative source is relative to the index."""
    given = os.environ.get("QUIRE_SKILL_MARKETPLACE_INDEX")
    path = Path(given) if given else paths.config / "skill-marketplace.json"
    if not (given or path.exists()):
        return []
    try:
        listed = convert(_with_usual_keys(parse_json(path.read_bytes())), _Index).skills
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not an index of skills: {error}.") from None
    for index, each in enumerate(listed):
        if not _GIT_URL.match(each.source_url):
            listed[index] = replace(each, source_url=str(path.parent / each.source_url))
    return listed


def _with_usual_keys(value: Any) -> Any:
    """Respell an index's keys. Unknown ones are ignored, and `SHA-256` must not be among them."""
    if isinstance(value, list):
        return list(map(_with_usual_keys, value))
    if not isinstance(value, dict):
        return value
    plain = ((re.sub(r"[\W_]", "", key).lower(), each) for key, each in value.items())
    return {key.replace("sourceurl", "sourceUrl"): _with_usual_keys(each) for key, each in plain}


def hash_skill(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in (name for name in list_plain_files(folder) if name.name != INSTALL_RECORD):
        content = hashlib.sha256((folder / name).read_bytes()).digest()
        digest.update(os.fsencode(name) + b"\0" + content)
    return digest.hexdigest()


def read_install_record(folder: Path) -> InstallRecord | None:
    """Return a skill's install record, or None if it has none that can be read."""
    try:
        path = folder / INSTALL_RECORD
        return read_stored(path, InstallRecord, newest=FORMAT_VERSION, remedy="Delete it")
    except (OSError, UsageError):
        return None


def has_drifted(folder: Path) -> bool:
    """Tell whether a skill's files have changed since it was installed."""
    return (record := read_install_record(folder)) is not None and record.sha256 != hash_skill(
        folder
    )


async def install(
    paths: Paths,
    runner: Runner,
    source: str,
    skills_folder: Path,
    *,
    name: str | None,
    pin: str | None,
    force: bool,
) -> Skill:
    """Install a skill, unless its digest differs from the `pin` or from that in the index.

    A name in the index means that skill, even beside a folder of the same name.
    """
    listed = (each for each in read_index(paths) if each.name.lower() == source.lower())
    if not (listing := next(listed, None)) and not _GIT_URL.match(source):
        path = Path(source).expanduser()
        source = str(path.resolve()) if path.exists() else source
    is_pinned = bool(pin)
    pin = pin or (listing.sha256 if listing else None)
    async with _fetch(runner, listing.source_url if listing else source) as folder:
        skill = read_skill(folder)
        if skill.path.name.lower() != "skill.md":
            raise UsageError(f"Move {skill.path} into a folder of its own, as SKILL.md.")
        digest = hash_skill(skill.path.parent)
        name = (name or (listing or skill).name).lower()
        if pin and digest != pin.lower().removeprefix("sha256:"):
            raise QuireError(
                f"Nothing was installed: its digest is {digest}, and not the pinned {pin}."
            )
        if not NAME.fullmatch(name):
            raise UsageError(f"`{name}` cannot name a folder. Give another with --name.")
        copy_folder(skill.path.parent, target := skills_folder / name, force=force)
    record = InstallRecord(FORMAT_VERSION, source, now(), digest, is_pinned)
    (target / INSTALL_RECORD).write_bytes(to_json(record))
    return read_skill(target)


async def update(paths: Paths, folder: Path, force: bool, runner: Runner) -> bool:
    """Install a skill again from its source, and tell whether that changed it."""
    if (before := read_install_record(folder)) is None:
        raise UsageError(f"{folder} has no record of its source that this Quire can read.")
    if has_drifted(folder) and not force:
        raise UsageError(f"{folder} has been changed since it was installed. --force replaces it.")
    pin = before.sha256 if before.is_pinned else None
    await install(
        paths, runner, before.source, folder.parent, name=folder.name, pin=pin, force=True
    )
    return hash_skill(folder) != before.sha256


@asynccontextmanager
async def _fetch(runner: Runner, source: str) -> AsyncIterator[Path]:
    """Yield a source's folder. A URL is `REPOSITORY[#REF[:FOLDER]]`, or a folder's GitHub page."""
    if not _GIT_URL.match(source):
        if not Path(source).exists():
            raise UsageError(f"`{source}` is not a path, a git URL or a name in the index.")
        yield Path(source)
        return
    url, _, rest = source.partition("#")
    page = _TREE_PAGE.fullmatch(source)
    url, ref, inner = page.groups() if page else (url, *rest.partition(":")[::2])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve() / "skill"
        folder.mkdir()
        steps = ("init", "-q"), ("fetch", "-q", "--depth=1", "--", url, ref or "HEAD")
        for step in (*steps, ("-c", "core.autocrlf=false", "checkout", "-q", "FETCH_HEAD")):
            argv = ("git", "-c", "core.hooksPath=/dev/null", *step)
            if await runner.run(Launch(argv, folder, _CLONE_SECONDS), output := OutputCapture()):
                raise QuireError(f"Git could not fetch it: {one_line(output.text, 300)}")
        if not (wanted := (folder / inner).resolve()).is_relative_to(folder):
            raise UsageError(f"`{inner}` is not a folder within that repository.")
        yield wanted
