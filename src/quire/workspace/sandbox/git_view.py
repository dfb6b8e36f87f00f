"""Keeping git at work in a sandbox that hides some of its files.

An untracked one is ignored. In place of a tracked one stands a file of the size that the index
gives, with a filter that answers with the index's content. So git sees no change, and makes none.
The settings for that are mounted over the repository's own, which stay as they are.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from quire.core.process import Runner, ignore
from quire.workspace.files import digest, real_path
from quire.workspace.git import common_folder, git_folder, git_launch
from quire.workspace.sandbox.rules import is_under

_NOTICE = b"# Quire hides this file from commands, as it may hold secrets.\n"
_FILTER = """
[filter "quire-hidden"]
clean = git cat-file blob :0:%f
smudge = cat
required = true
"""
_ATTRIBUTES = "filter=quire-hidden -diff -text -ident !working-tree-encoding"
_MAX_IN_FOLDER = 50  # git may start a filter for each


class GitView:
    """The stand-ins that one sandbox mounts. They are kept in a temporary folder in `parent`."""

    def __init__(self, parent: Path, runner: Runner) -> None:
        self._folder = TemporaryDirectory(prefix="masks-", dir=parent, ignore_cleanup_errors=True)
        self._runner = runner
        self._known: dict[Path, tuple[object, dict[Path, Path]]] = {}

    def close(self) -> None:
        self._folder.cleanup()

    async def stand_ins(
        self,
        root: Path,
        hidden: Iterable[Path],
        globs: Sequence[str],
        is_open: Callable[[Path], bool],
    ) -> dict[Path, Path]:
        """Return what to mount at each place. `globs` fit files that are hidden by other means.

        A `.git` file could name any folder, so only a git folder that `is_open` is touched.
        """
        by_top: dict[Path | None, list[Path]] = defaultdict(list, {_work_tree(root): []})
        for path in hidden:
            by_top[_work_tree(path.parent)].append(path)
        found: dict[Path, Path] = {}
        for top, paths in by_top.items():
            git = top and (paths or globs) and git_folder(top)
            if top and git and is_open(real_path(common_folder(git)) / "config"):
                found |= await self._of_repository(top, git, paths, globs)
        return found

    async def _of_repository(
        self, top: Path, git: Path, hidden: list[Path], globs: Sequence[str]
    ) -> dict[Path, Path]:
        common = real_path(common_folder(git))
        sources = [
            git / "index",
            *(common / n for n in ("config", "info/exclude", "info/attributes")),
        ]
        state, made = self._known.get(top, (None, {}))
        if state == (hidden, globs, _versions(sources)) and all(map(Path.exists, made.values())):
            return made
        before = _versions(sources)
        names = [str(path.relative_to(top)) for path in hidden]
        tracked = await self._tracked(top, names)
        ignored = [*map(_pattern, names), *filter(None, (_relative(each, top) for each in globs))]
        additions = {"info/exclude": "\n".join(ignored)}
        made = {}
        for path, name in zip(hidden, names, strict=True):
            inside = {n[len(name) :]: v for n, v in tracked.items() if is_under(n, [name])}
            if inside:
                made[path] = self._stand_in(inside)
        if made:
            patterns = [_pattern(str(p.relative_to(top))) + "/**" * p.is_dir() for p in made]
            lines = (f"{_quoted(each)} {_ATTRIBUTES}" for each in patterns)
            additions |= {"info/attributes": "\n".join(lines), "config": _FILTER}
        try:
            made |= {common / n: self._extended(common / n, text) for n, text in additions.items()}
        except OSError:  # without its filter, a stand-in could be committed
            return {}
        self._known[top] = (hidden, globs, before), made
        return made

    async def _tracked(self, top: Path, names: list[str]) -> dict[str, tuple[int, bool]]:
        """Return the size that the index has for each file, and whether it is a program."""
        query = ("--literal-pathspecs", "ls-files", "-z", "--stage", "--debug", "--", *names)
        output = bytearray()
        if names:
            await self._runner.run(git_launch(top, *query), output.extend, ignore)
        rows = re.findall(rb"(\d{6}) \w+ \d\t([^\0]*)\0.*?size: (\d+)", output, re.DOTALL)
        sound = (row for row in rows if b".." not in row[1].split(b"/"))
        # A size of 0 tells git to look again, and would go on doing so for an empty stand-in.
        return {
            os.fsdecode(name): (int(size) or len(_NOTICE), mode == b"100755")
            for mode, name, size in sound
        }

    def _stand_in(self, files: dict[str, tuple[int, bool]]) -> Path:
        """Make a stand-in for one file, which has no name here, or for a folder of them."""
        made = Path(self._folder.name, digest(ascii(files).encode()))
        if made.exists():
            return made
        if len(files) > _MAX_IN_FOLDER:  # git leaves alone what it cannot look at
            made.mkdir(mode=0o400, parents=True)
            return made
        for name, (size, is_program) in files.items():
            path = Path(f"{made}{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_NOTICE.ljust(min(size, 65_536), b"\n"))
            os.truncate(path, size)
            os.utime(path, (1, 1))
            path.chmod(0o500 if is_program else 0o400)
        return made

    def _extended(self, original: Path, text: str) -> Path:
        """Return a copy of a file with text added. Only what exists can be mounted over."""
        if real_path(original) != original or original.is_fifo():
            raise PermissionError(f"{original} is not a plain file")
        if not original.exists():
            original.parent.mkdir(exist_ok=True)
            original.touch()
        content = b"%b\n%b\n" % (original.read_bytes(), os.fsencode(text))
        if not (copy := Path(self._folder.name, digest(content))).exists():
            copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy.write_bytes(content)
        return copy


def _work_tree(folder: Path) -> Path | None:
    return next(
        (each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), None
    )


def _versions(paths: Iterable[Path]) -> dict[Path, tuple[int, int, int]]:
    found = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            found[path] = status.st_ino, status.st_ctime_ns, status.st_size
    return found


def _pattern(name: str) -> str:
    """Return git's pattern for just one path."""
    return "/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", name).replace("\n", "?")


def _quoted(pattern: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", pattern) + '"'


def _relative(pattern: str, top: Path) -> str | None:
    """Return git's pattern for an absolute glob, if that can fit in this work tree."""
    start, gap, rest = pattern.partition("/**/")
    escaped = glob.escape(str(top))
    if is_under(pattern, [escaped]):
        return pattern.removeprefix(escaped)
    return f"**/{rest}" if gap and is_under(escaped, [start]) else None
