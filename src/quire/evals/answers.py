"""A task's answer, which is a past commit: keeping it from the agent, and putting in its tests."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from quire.core.process import Launch, Runner
from quire.receipts.changed_tests import TEST_PATH
from quire.settings.paths import Paths
from quire.settings.safety_file import HIDDEN_VARIABLE
from quire.workspace.environment import user_environment
from quire.workspace.files import real_path
from quire.workspace.git import PLAIN_DIFF, git_launch, git_output, split_fields

_EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
_FOUND_BY_RUNNERS = re.compile(r".*\.(py|ini|toml|go|rs|[cm]?[jt]sx?|R)")


def hidden_paths(names: Iterable[str], folder: Path, own: Paths) -> list[Path]:
    """Return the places to hide, less the virtualenvs in them and Quire's closed folders.

    The user's state is among them, since it has snapshots of the repository.
    """
    programs = (Path(each).parent for each in os.get_exec_path())
    places = [real_path(folder / name) for name in (*names, str(own.state))]
    inside = (entry for place in places if place.is_dir() for entry in place.iterdir())
    environments = filter(_is_environment, (Path(sys.prefix), *programs, *inside))
    kept = set(map(real_path, (own.config, own.data, own.cache, *environments)))
    kept |= {real_path(Path.home())} - set(places)

    def around(path: Path) -> Iterator[Path]:
        if not any(each.is_relative_to(path) for each in kept):
            yield path
        elif path not in kept and path.is_dir():
            for entry in sorted(path.iterdir()):
                yield from () if entry.is_symlink() else around(entry)

    found = [path for place in places for path in around(place)]
    return [path for path in dict.fromkeys(found) if set(path.parents).isdisjoint(found)]


def _is_environment(folder: Path) -> bool:
    return any(os.access(folder / mark, os.F_OK) for mark in ("pyvenv.cfg", "conda-meta"))


def project_path(repository: Path) -> str:
    """Return the user's `PATH`, led by the repository's virtualenv, which a checkout lacks."""
    own = (repository / name / "bin" for name in (".venv", "venv"))
    usual = user_environment(repository).get("PATH", os.defpath)
    return os.pathsep.join([*(str(each) for each in own if each.is_dir()), usual])


def answer_environment(repository: Path, root: Path, hidden: Iterable[Path]) -> dict[str, str]:
    """Return the variables that close the ways to an answer, the web among them.

    Python is made to import from the workspace, and not from where the project is installed.
    """
    imports = str(root / "src"), str(root), os.environ.get("PYTHONPATH")
    return {
        HIDDEN_VARIABLE: "\n".join(map(str, hidden)),
        "QUIRE_NO_NETWORK_TOOLS": "1",
        "PATH": project_path(repository),
        "PYTHONPATH": os.pathsep.join(filter(None, imports)),
    }


async def read_git(runner: Runner, repository: Path, *arguments: str) -> bytes:
    return await git_output(runner, git_launch(repository, "--literal-pathspecs", *arguments))


async def changed_paths(runner: Runner, repository: Path, old: str, new: str) -> list[str]:
    listing = "diff-tree", "-r", "-z", "--name-only", old, new
    return split_fields(await read_git(runner, repository, *listing))


async def placing_tests(
    runner: Runner, repository: Path, start: str, commit: str, touched: Collection[str], root: Path
) -> Launch:
    """Return the command that makes a workspace's tests those of `commit`.

    A test file that the agent added is removed if a test runner would find it. Others stay, since
    the build may list them. The command writes where the agent did, so it must be confined.
    """
    present = set(await changed_paths(runner, repository, _EMPTY_TREE, commit))
    undone = (path for path in touched if path in present or _FOUND_BY_RUNNERS.fullmatch(path))
    changed = {*await changed_paths(runner, repository, start, commit), *undone}
    paths = sorted(filter(TEST_PATH.search, changed))
    diff = "diff-tree", "-p", "--binary", *PLAIN_DIFF, _EMPTY_TREE, commit, "--", *paths
    patch = await read_git(runner, repository, *diff) if paths else b""
    script = 'rm -rf -- "$@"' + (" && git apply --whitespace=nowarn" if patch else "")
    return Launch(("bash", "-c", script, "quire", *paths), root, stdin=patch)
