"""Running git for Quire's own needs, so that it starts no program that a repository names."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from quire.core.errors import QuireError
from quire.core.process import Launch, Runner, ignore
from quire.core.text import one_line
from quire.workspace.capture import OutputCapture

TIMEOUT_SECONDS = 30

_SETTINGS = (
    "core.fsmonitor=false",
    f"core.hooksPath={os.devnull}",
    "core.quotePath=false",
    "color.ui=false",
    "diff.submodule=short",
    "log.showSignature=false",
    "diff.autoRefreshIndex=false",  # or a diff would take the lock on the index
)
# A partial clone would fetch what it lacks, through a program that its configuration names.
_ENVIRONMENT = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
_ENVIRONMENT["LANGUAGE"] = "en"  # what git says goes into Quire's own messages
PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color", "--ignore-submodules=dirty")
STATUS = ("--short", "--branch", "--ignore-submodules=dirty")

_ENCODED_IMAGE = r'(?m)^([-+ ][ \t]*"image/[a-z]+": ")((?:[A-Za-z0-9+/=]|\\[n/]){200,}+)(?=")'


class GitObjects(Protocol):
    """A repository, or a store of snapshots."""

    async def output(self, *arguments: str) -> bytes: ...


def without_encoded_images(patch: str) -> str:
    """Cut the base64 of notebooks' plots out of a diff that a model is to read."""
    return re.sub(_ENCODED_IMAGE, lambda m: f"{m[1]}[… {len(m[2])} characters cut …]", patch)


def git_launch(cwd: Path, *arguments: str, settings: Mapping[str, str] = {}) -> Launch:
    """Build the launch of a git command that does not read the work tree through filters."""
    options = [word for setting in _SETTINGS for word in ("-c", setting)]
    # These go in the environment, where a key may hold `=`.
    environment = _ENVIRONMENT | {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings.items()):
        environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return Launch(("git", "--no-pager", *options, *arguments), cwd, TIMEOUT_SECONDS, environment)


async def filterless_launch(runner: Runner, cwd: Path, *arguments: str) -> Launch:
    """Build the launch of a git command on files, with the repository's own filters turned off."""
    listed = await git_fields(runner, cwd, "config", "-z", "--show-scope", "--name-only", "--list")
    entries = zip(listed[::2], listed[1::2], strict=True)
    own = (key for scope, key in entries if scope in ("local", "worktree"))
    drivers = {key.rpartition(".")[0] for key in own if key.startswith("filter.")}
    keys = "clean", "smudge", "process", "required"
    off = {f"{driver}.{key}": "" for driver in drivers for key in keys}
    return git_launch(cwd, *arguments, settings=off)


async def git_fields(runner: Runner, cwd: Path, *arguments: str, stdin: bytes = b"") -> list[str]:
    """Return the NUL-ended fields that git prints. Where it fails or is missing, there are none."""
    output = bytearray()
    try:
        await runner.run(replace(git_launch(cwd, *arguments), stdin=stdin), output.extend, ignore)
    except FileNotFoundError:
        return []
    return split_fields(output)


async def git_output(
    runner: Runner, launch: Launch, max_status: int = 0, failure: type[QuireError] = QuireError
) -> bytes:
    """Return what git prints. A status above `max_status` raises `failure` with git's message."""
    output = bytearray()
    errors = OutputCapture()
    if not 0 <= await runner.run(launch, output.extend, errors) <= max_status:
        raise failure(f"git failed: {one_line(errors.text, 300)}")
    return bytes(output)


async def tree_entries(objects: GitObjects, tree: str) -> dict[str, str]:
    """Return the mode and the id of every file."""
    listed = split_fields(await objects.output("ls-tree", "-r", "-z", tree))
    rows = (row.split("\t", 1) for row in listed)
    return {path: mode_and_id.replace(" blob ", " ") for mode_and_id, path in rows}


async def signed_kinds(runner: Runner, cwd: Path) -> frozenset[str]:
    """Return which of `commit` and `tag` git is set to sign."""
    query = ("config", "-z", "--type=bool", "--get-regexp", r"^(commit|tag)\.gpgsign$")
    listed = await git_fields(runner, cwd, *query) if cwd.is_dir() else []
    last = {entry.partition(".")[0]: entry.endswith("true") for entry in listed}
    return frozenset(kind for kind, signs in last.items() if signs)


def split_fields(output: bytes | bytearray) -> list[str]:
    """Split git's NUL-terminated output."""
    return os.fsdecode(bytes(output)).split("\0")[:-1]


def git_folder(start: Path) -> Path | None:
    """Find the git folder of the work tree that a folder is in, without starting git."""
    for folder in (start, *start.parents):
        with suppress(OSError):
            git = folder / ".git"
            if git.is_file():
                git = folder / git.read_text(errors="replace").removeprefix("gitdir:").strip()
            if (git / "HEAD").exists():
                return git
    return None


def common_folder(git: Path) -> Path:
    """Return the git folder that a linked work tree shares with the others."""
    pointer = git / "commondir"
    return git / os.fsdecode(pointer.read_bytes()).strip() if pointer.is_file() else git


def head_commit(start: Path) -> str | None:
    """Read which commit is checked out, without starting git. A reftable gives None."""
    if (git := git_folder(start)) is None:
        return None
    with suppress(OSError):
        head = (git / "HEAD").read_bytes().strip()
        common = common_folder(git)
        if (ref := head.removeprefix(b"ref: ")) != head:
            loose = common / os.fsdecode(ref)
            head = loose.read_bytes().strip() if loose.is_file() else _read_packed_ref(common, ref)
        return head.decode() if re.fullmatch(rb"[0-9a-f]{40,64}", head) else None
    return None


def _read_packed_ref(common: Path, ref: bytes) -> bytes:
    before, found, _ = (common / "packed-refs").read_bytes().partition(b" %b\n" % ref)
    return before.rpartition(b"\n")[2] if found else b""
