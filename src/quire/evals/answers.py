"""A task's answer, which is a past commit: keeping it from the agent, and judging by its tests."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import accumulate, product
from pathlib import Path

from msgspec.structs import replace
from wcmatch import glob

from quire.core.process import Launch, Runner
from quire.receipts.changed_tests import TEST_PATH
from quire.settings.paths import Paths
from quire.settings.safety_file import HIDDEN_VARIABLE
from quire.workspace.environment import user_environment
from quire.workspace.files import real_path
from quire.workspace.git import PLAIN_DIFF, git_launch, git_output, split_fields

_EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
_TEST_PROGRAM = re.compile(
    r"(?i)(^|/)\w+(?<!la)(?<!con)(?<!short)(?<!fas)(?<!grea)tests?\.(c|cc|cpp|cxx|f|f90)$"
)
_BUILD_FILE = re.compile(
    r"(?i)(^|/)((gnu)?makefile(\.\w+)?|cmakelists\.txt|cmake\w*presets\.json|configure(\.ac)?"
    r"|meson(\.build|\.options|_options\.txt)|build\.(ninja|bazel|rs|gradle(\.kts)?)|pom\.xml"
    r"|(fpm|pyproject|cargo|project|pixi)\.toml|setup\.(py|cfg)|(noxfile|\w+customize)\.py"
    r"|package\.json|(jest|vitest)\.config\.\w+|go\.mod|justfile|sconstruct|\.cargo/.*"
    r"|[^/]*\.(mk|cmake|(dist|egg)-info/.*))$"
)
# A command's first word, an interpreter's first argument, or a program that a wrapper starts.
_SCRIPT = re.compile(
    r"(?m)(?=(?:(?:^|[;&|(])\s*(?:\w+=\S*\s+)*(?:(?:\.|source)\s+)?"
    r"|\b(?:[a-z]{0,2}sh|python[\d.]*|perl|julia|node|Rscript)\s+(?:-\w+\s+)*"
    r"|\s(?=\./[\w/-]+(?:\.sh)?(?![\w./-])))[\"']?([\w./-]+))"
)


class CheckFiles:
    """The files that decide what a check's verdict means: the tests, and those that run them.

    `patterns` match more tests. A file that one of the `commands` runs as a script is a build file.
    """

    def __init__(self, patterns: Iterable[str], commands: Iterable[str]) -> None:
        names = [each.removeprefix("./").strip("/") for each in patterns]
        globs = [each + rest for each in names for rest in ("", "/**")]
        self._given = glob.compile(globs, flags=glob.GLOBSTAR | glob.DOTGLOB)
        self._scripts = {path for line in commands for path in _started_scripts(line)}

    def is_test(self, path: str) -> bool:
        return bool(TEST_PATH.search(path) or _TEST_PROGRAM.search(path) or self._given.match(path))

    def __contains__(self, path: str) -> bool:
        return self.is_test(path) or path in self._scripts or bool(_BUILD_FILE.search(path))


def _started_scripts(command: str) -> Iterator[str]:
    """Yield the paths that a command may start, from the top or from a folder that it enters."""
    entered = re.findall(r"\b(?:cd|pushd)\s+[\"']?([\w./-]+)", command)
    folders = {"", *entered, *accumulate(entered, os.path.join)}
    for folder, name in product(folders, _SCRIPT.findall(command)):
        yield os.path.normpath(Path(folder, name))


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


async def changed_paths(
    runner: Runner, repository: Path, old: str, new: str, *options: str
) -> list[str]:
    listing = "diff-tree", "-r", "-z", "--name-only", *options, old, new
    return split_fields(await read_git(runner, repository, *listing))


async def placing_checks(
    runner: Runner, repository: Path, start: str, commit: str, checks: CheckFiles, root: Path
) -> Launch:
    """Return the command that gives a fresh checkout of `start` the check files of `commit`."""
    changed = await changed_paths(runner, repository, start, commit)
    paths = [path for path in changed if path in checks]
    diff = "diff-tree", "-p", "--binary", *PLAIN_DIFF, _EMPTY_TREE, commit, "--", *paths
    patch = await read_git(runner, repository, *diff) if paths else b""
    removing = 'git update-index --force-remove -- "$@" && rm -rf -- "$@"'
    script = removing + (" && git apply --index --whitespace=nowarn" if patch else "")
    return Launch(("bash", "-c", script, "quire", *paths), root, stdin=patch)


async def commit_all(runner: Runner, root: Path, seconds: float) -> None:
    """Commit a checkout's changes, since a check may ask git for the files or for a difference."""
    settings = {"user.name": "Quire", "user.email": "quire@localhost", "maintenance.auto": "false"}
    for command in ("add --all", "commit --quiet --allow-empty --no-gpg-sign --message=Check"):
        launch = git_launch(root, *command.split(), settings=settings)
        await git_output(runner, replace(launch, timeout=seconds))
