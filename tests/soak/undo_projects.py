"""Seeded projects, the calls that change them, and their state as the user would see it."""

import os
import random
import shutil
import stat
import subprocess
import zlib
from pathlib import Path
from typing import NamedTuple

from quire.workspace.undo.git_files import index_identity
from quire.workspace.undo.versions import SMALL

_SMALL_FILES = ("a.txt", "b.txt", "run.sh", "src/c.py", "src/deep/d.py", "src/é \n.py", "one")
_LARGE_FILES = ("mesh.dat", "out/run.log")
_FILES = ("a.txt", "b.txt", "run.sh", "src/c.py", "one", "two", *_LARGE_FILES)
_COMMANDS = (
    "echo {text} > {file}",
    "echo {text} >> {file}",
    "echo {text} 1<> {file}",
    "echo {text} > link",
    "echo {text} > new-{text}",
    "truncate -s 3 {file}",
    "sed -i 1s/^/{text}/ {file}",
    "rm {file}",
    "rm {file}; echo {text} > {file}",
    "rm one; echo {text} > two",
    "cp {file} {other}",
    "mv {file} {other}",
    "mv {file} moved-{text}",
    "mv {file} moved; echo {text} > moved",
    "mv {file} swap; mv {other} {file}; mv swap {other}",
    "ln {file} also; echo {text} >> also",
    "ln -sfn {file} link",
    "chmod 640 {file}",
    "chmod 700 src",
    "mkdir -p made/deep; echo {text} > made/deep/file",
    "rm -r {folder}",
    "mv {folder} folder-{text}",
    "rm -r {folder}; echo {text} > {folder}",
    "rm b.txt; mkdir b.txt; echo {text} > b.txt/file",
)
_REFLOG = ".git/logs/HEAD"
_GIT_COMMANDS = (
    "echo {text} >> a.txt; git commit -qam {text}",
    "git checkout -qb {text}",
    "git rm -qf b.txt",
    "rm -rf .git",
)


class ToolWrite(NamedTuple):
    """A file that Quire writes itself, as `write` and `edit` do."""

    path: str
    text: str


class Entry(NamedTuple):
    """The state of a path. `names` are all that its file has in the project."""

    kind: str
    mode: int
    content: bytes
    names: tuple[str, ...] = ()

    def __repr__(self):
        content = f"{len(self.content)} bytes, crc {zlib.crc32(self.content):x}"
        return f"{self.kind} {self.mode:o}, {content}, names {self.names}"


class Project:
    """A project's files and a turn's calls, both given by a seed. No two files are alike."""

    def __init__(self, seed, template):
        self.seed = seed
        self._template = template
        chance = random.Random(seed)
        self.has_git = chance.random() < 0.25
        self.is_scanned = seed % 10 == 9 and not self.has_git
        """Whether the fallback's snapshots watch its commands. Those have no copy of a pipe."""
        commands = [chance.choice(_COMMANDS) for _ in range(chance.randint(3, 6))]
        commands[0] = _COMMANDS[seed % len(_COMMANDS)]
        if self.has_git:
            commands.insert(chance.randrange(3), chance.choice(_GIT_COMMANDS))
        commands = [_fill_in(each, chance) for each in commands]
        cut = chance.randint(1, len(commands))
        self.calls = ["; ".join(part) for part in (commands[:cut], commands[cut:]) if part]
        if chance.random() < 0.4:
            path = chance.choice(["a.txt", "one", "mesh.dat", "written/by/tool"])
            self.calls.insert(chance.randrange(3), ToolWrite(path, f"written in {seed}\n"))

    def build(self, root):
        _write_files(root)
        if not self.is_scanned:
            os.mkfifo(root / "out/pipe")
        if self.has_git:
            shutil.copytree(self._repository(), root / ".git")

    def _repository(self):
        if not self._template.exists():
            _write_files(self._template)
            script = "git init -q --template= && git add a.txt b.txt && git commit -qm start"
            subprocess.run(script, shell=True, cwd=self._template, check=True)
        return self._template / ".git"


def _fill_in(command, chance):
    file, other = chance.sample(_FILES, 2)
    folder = chance.choice(["src", "out", "empty"])
    return command.format(file=file, other=other, folder=folder, text=f"t{chance.getrandbits(24)}")


def _write_files(root):
    for name in (*_SMALL_FILES, *_LARGE_FILES):
        line = f"the user's {name}\n".encode()
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(line * (SMALL // len(line) + 99 if name in _LARGE_FILES else 9))
        os.utime(root / name, (1e9, 1e9))
    (root / "run.sh").chmod(0o755)
    (root / "b.txt").chmod(0o600)
    (root / "two").hardlink_to(root / "one")
    (root / "link").symlink_to("a.txt")
    (root / "empty").mkdir(mode=0o750)


def read_state(root):
    """Return the entry of each path, apart from the folder in which Quire may keep saved files."""
    statuses = {str(path.relative_to(root)): path.lstat() for path in sorted(root.rglob("*"))}
    statuses = {n: s for n, s in statuses.items() if n != ".quire" and ".quire/saved" not in n}
    state = {}
    for name, status in statuses.items():
        kind = stat.filemode(status.st_mode)[0].replace("-", "f")
        names = [other for other, each in statuses.items() if each.st_ino == status.st_ino]
        content = _read_content(Path(root, name), kind)
        state[name] = Entry(kind, stat.S_IMODE(status.st_mode), content, tuple(names))
    return state


def _read_content(path, kind):
    if kind == "l":
        return os.fsencode(path.readlink())
    content = path.read_bytes() if kind == "f" else b""
    identity = path.match(".git/index") and index_identity(content)
    return identity.encode() if identity else content


def differing_paths(state, expected):
    """Return the paths that are not as expected. Git's objects and HEAD's reflog may have grown."""

    def is_as_expected(path):
        found = state.get(path)
        wanted = expected.get(path)
        if path == _REFLOG and found and wanted:
            return found.content.startswith(wanted.content)
        if not wanted and (path.startswith(".git/objects") or path in (".git/logs", _REFLOG)):
            return True
        return (found and found[:3]) == (wanted and wanted[:3])

    return {path for path in {*state, *expected} if not is_as_expected(path)}
