"""The places that stay open inside the home's dot entries and Quire's folders, which are closed."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from quire.safety.paths import xdg_folders
from quire.settings.paths import Paths

_TOOLCHAINS = """
    .local/bin .local/lib .local/lib64 .local/libexec .local/include .local/opt .local/pipx
    .local/easybuild .local/share/uv/python .local/share/uv/tools .local/share/pipx
    .local/share/virtualenvs .local/share/mamba .local/share/mise .local/share/pnpm
    .local/share/hatch .local/share/pdm .local/share/pypoetry .local/share/jupyter/kernels
    .local/share/cmake .local/share/pkgconfig .local/share/fonts .local/share/modulefiles
    .cache/pypoetry/virtualenvs .conda .mamba .micromamba .pixi .pyenv .rye .virtualenvs .venv*
    .cargo .rustup .julia .juliaup .spack .nvm .volta .bun .deno .asdf .rbenv .sdkman .opam .ghcup
    .elan .linuxbrew .nix-profile .TinyTeX .texlive* .R .cmake .m2/repository .m2/wrapper
    .gradle/caches .gradle/wrapper .gradle/jdks .lmod.d .config/lmod .modulerc* .modules .openmpi
"""
_CONFIGURATION = """
    .gitconfig* .gitignore* .gitattributes* .gitmessage* .githooks .git-hooks .git-template*
    .config/git .condarc .mambarc .config/conda .pip .config/pip .config/uv .config/ccache
    .config/go/env .config/matplotlib .config/ruff .config/fontconfig .fonts .terminfo .clang-*
    .editorconfig .agents/skills .claude/skills .codex/skills .copilot/skills
    .config/opencode/skills
"""
# These are the project's, when that is the home itself.
_OF_A_PROJECT = ".git .gitmodules .github .gitlab* .quire .pre-commit* .*_cache .tox .nox .coverage"
_OF_QUIRE = ("skills", "extensions", "prompts", "agents")
_BESIDE_PROGRAMS = ("lib", "lib64", "libexec", "include", "share")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_SEARCH_PATHS = """LD_LIBRARY_PATH LIBRARY_PATH CPATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH PYTHONPATH
    MODULEPATH R_LIBS R_LIBS_USER GOROOT JAVA_HOME SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE"""
_NAMED_BY_GIT = re.compile(
    r'(?im)^\s*(?:path|excludesfile|attributesfile|hookspath|template(?:dir)?)\s*=\s*"?([^\n"#;]*\w)'
)
_MAX_LINKS = 40
_MAX_RESULTS = 8  # each is a mount


class OpenPlaces:
    """Toolchains, harmless configuration, and the parts of Quire's folders that a command needs."""

    def __init__(self, root: Path, home: Path, own: Paths, granted: Iterable[Path]) -> None:
        self._root = root
        self._home = home
        self._own = own
        self._writable = [root, *granted]

    @cached_property
    def paths(self) -> set[str]:
        """The real places, and the links that lead to them."""
        own = self._own
        places = [*self._writable, own.git_hooks, own.build_cache_of(self._root)]
        places += [own.config / name for name in _OF_QUIRE]
        places += [Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable)]
        places += [Path(__file__).parent.parent, *self._listed(), *self._on_search_paths()]
        places += self._named_by_git()
        if (self._root.parent / "index").is_file():  # a copy on a node, whose git objects are here
            places.append(self._root.parent.parent / "git/objects")
        return {step for place in set(places) for step in _trail(str(place), self._writable)}

    def _named_by_git(self) -> Iterator[Path]:
        """Yield what the user's git configuration includes, unless a command could write that."""
        folder = xdg_folders(self._home).get(".config", self._home / ".config")
        for file in (self._home / ".gitconfig", folder / "git/config"):
            if not any(map(file.is_relative_to, self._writable)):
                with suppress(OSError):
                    named = _NAMED_BY_GIT.findall(os.fsdecode(file.read_bytes()))
                    yield from (file.parent / os.path.expanduser(name) for name in named)  # noqa: PTH111

    def _listed(self) -> Iterator[Path]:
        names = [*_TOOLCHAINS.split(), *_CONFIGURATION.split()]
        names += _OF_A_PROJECT.split() if self._root == self._home else []
        for usual, moved in xdg_folders(self._home).items():
            inside = (name for name in names if name.startswith(f"{usual}/"))
            yield from _matches(moved, [name.removeprefix(f"{usual}/") for name in inside])
        yield from _matches(self._home, names)
        yield from filter(_is_environment, _matches(self._home, [".*"]))

    def _on_search_paths(self) -> Iterator[Path]:
        for name in _SEARCH_PATHS.split():
            folders = os.environ.get(name, "").split(os.pathsep)
            yield from filter(Path.is_absolute, map(Path, folders))
        for folder in filter(Path.is_absolute, map(Path, os.get_exec_path())):
            yield from self._installation(folder)
            for link in _links_out_of(folder) if folder.is_relative_to(self._home) else ():
                yield link
                for program in map(Path, _trail(str(link), self._writable)):
                    if program.parent.name == "bin":
                        yield from self._installation(program.parent)

    def _installation(self, programs: Path) -> list[Path]:
        """Return what a folder of programs needs. Its parent may hold their credentials too."""
        prefix = programs.parent
        if "/." not in str(prefix):
            return [programs]
        if _is_environment(prefix):
            return [prefix]
        beside = [prefix / name for name in _BESIDE_PROGRAMS]
        return [programs, *(each for each in beside if each != self._home / ".local/share")]


class OffloadedResults:
    """The long results that a session's ledger names last, among those of all sessions."""

    def __init__(self, ledger: Path, blobs: Path) -> None:
        self._ledger = ledger
        self._blobs = os.path.realpath(blobs)
        self._offset = 0
        self._names: list[bytes] = []

    def paths(self) -> list[str]:
        """Return their paths. A call that names an older one is in the ledger before it runs."""
        with suppress(OSError), self._ledger.open("rb") as file:
            file.seek(self._offset)
            added = file.read().rpartition(b"\n")[0]
            self._offset += len(added)
            named = [*self._names, *re.findall(rb"blobs/([0-9a-f]{16}\.txt)", added)]
            self._names = list(dict.fromkeys(reversed(named)))[:_MAX_RESULTS][::-1]
        return [f"{self._blobs}/{name.decode()}" for name in self._names]


def _is_environment(folder: Path) -> bool:
    return any(os.access(f"{folder}/{mark}", os.F_OK) for mark in _ENVIRONMENT_MARKS)


def _matches(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield what exists of these names, and those with no slash, which may be made later.

    One with no slash may hold a `*`.
    """
    entries: list[str] = []
    with suppress(OSError):
        entries = os.listdir(folder)  # noqa: PTH208
    for name in names:
        start, star, end = name.partition("*")
        if star:
            yield from (folder / e for e in entries if e.startswith(start) and e.endswith(end))
        top, slash, _ = name.partition("/")
        if not slash or (top in entries and os.path.lexists(folder / name)):
            yield folder / (start + end)


def _links_out_of(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            links = [Path(entry.path) for entry in entries if entry.is_symlink()]
        return [link for link in links if link.readlink().parent.parts]
    except OSError:
        return []


def _trail(path: str, writable: Sequence[Path]) -> Iterator[str]:
    """Yield each link on the way to a path, and then the real path.

    It ends at a link in a `writable` folder, which a command may have made.
    """
    reached = "/"
    names = path.split("/")
    links = 0
    while names and links < _MAX_LINKS:
        step = os.path.normpath(f"{reached.rstrip('/')}/{names.pop(0)}")
        try:
            target = os.readlink(step)  # noqa: PTH115
        except OSError:
            reached = step
            continue
        yield step
        if any(map(Path(step).is_relative_to, writable)):
            return
        links += 1
        names[:0] = target.split("/")
        reached = "/" if target.startswith("/") else reached
    if not names:
        yield reached
