"""The path policies: what may not be read, written or deleted."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import compress
from pathlib import Path, PurePath
from typing import Literal

from quire.core.paths import as_path
from quire.core.patterns import lazy_pattern
from quire.core.records import Record
from quire.settings.paths import Paths
from quire.settings.safety_file import SafetyFile

Operation = Literal["read", "write", "delete"]
MaskMode = Literal["always", "untracked", "content", "closed", "never"]

BUILT_IN = "built in"
SECRET = "zeroAccessPaths"
PROTECTED = "protectedArtifact"

_REFUSED_OPERATIONS: dict[str, tuple[Operation, ...]] = {
    SECRET: ("read", "write", "delete"),
    PROTECTED: ("write", "delete"),
    "readOnlyPaths": ("write", "delete"),
    "noWritePaths": ("write", "delete"),
    "noDeletePaths": ("delete",),
}
_SECRET_NAMES = ".env .env.local .netrc .pgpass .git-credentials id_rsa id_ecdsa id_ed25519"
# Projects commit such files on purpose, and git and their tests must then be able to read them.
_PERHAPS_SECRET = """.env.* .npmrc .pypirc secrets.yaml secrets.yml *.tfstate *.tfstate.backup
    *service-account*.json *service_account*.json *.p12 *.pfx *.keytab dump.sql backup.sql
    *.dump.sql"""
_KEY_NAMES = "*.pem *.key"
_SECRET_BY_CONTENT = f"{_KEY_NAMES} .envrc *.env"
_NOT_SECRET = lazy_pattern(r"(?i).*/(\.env\.(example|sample|template|dist)|cacert\.pem)$")
_HOME_SECRETS = """.ssh .gnupg .aws .azure .kube .docker .netrc .npmrc .pypirc .pgpass .globus
    .git-credentials .password-store .config/gcloud .config/gh .config/rclone
    .config/git/credentials .cargo/credentials* .cache/huggingface/*token* .local/share/keyrings
    .claude/.credentials.json .codex/auth.json .config/clio-coder/credentials.yaml
    .julia/servers .julia/logs/repl_history.jl .spack/gpg .pixi/auth* .mamba/auth .conda/tokens"""
# Configuration that stays open unless a password has been put in it.
_HOME_SECRETS_BY_CONTENT = """.condarc .mambarc .conda/.condarc .config/conda/.condarc .pip/pip.conf
    .config/pip/pip.conf .config/uv/uv.toml .config/go/env .cargo/config .cargo/config.toml
    .julia/config/startup.jl .spack/mirrors.yaml .pixi/config.toml .rye/config.toml .nvm/.npmrc"""
_XDG_VARIABLES = {
    ".config": "XDG_CONFIG_HOME",
    ".cache": "XDG_CACHE_HOME",
    ".local/share": "XDG_DATA_HOME",
    ".local/state": "XDG_STATE_HOME",
}
_SHELL_FILES = """.bashrc .bash_profile .bash_login .profile .zshrc .zshenv .zprofile .cshrc .tcshrc
    .*_history .gitconfig .config/git .config/fish"""
_AGENT_FOLDERS = """.agents .antigravity .claude .clio-coder .codex .config/opencode .copilot
    .cursor .gemini .github/skills .opencode .pi"""
_SYSTEM_FOLDERS = "/etc /usr /bin /sbin /lib /lib64 /boot /sys"
_has_wildcard = cache(glob.has_magic)


class PathRule(Record, frozen=True):
    """A rule on a path. `pattern` is an absolute glob for a subtree, with `**` for any folders.

    `mask` says when the sandbox enforces the rule too: `untracked` spares what git holds as it is,
    such as a test's key. So does `content`, which holds only for a file with a secret in it. A
    `closed` rule does not hold for what is open inside it, for tools and commands alike.
    """

    key: str
    pattern: str
    origin: str
    mask: MaskMode = "always"
    files_only: bool = False

    def existing(self) -> list[str]:
        """List the paths that fit a pattern with no `**`."""
        if _has_wildcard(self.pattern):
            return glob.glob(self.pattern, include_hidden=True)  # noqa: PTH207
        return [self.pattern] if os.access(self.pattern, os.F_OK) else []

    @property
    def start(self) -> str:
        """The folder from which a pattern's `**` starts."""
        return re.sub(r"\[([*?[])\]", r"\1", self.pattern.partition("/**")[0])


class PathPolicy:
    """A set of rules on resolved paths. Letter case is ignored, as some file systems ignore it."""

    def __init__(
        self,
        rules: Iterable[PathRule],
        readable: Sequence[Path] = (),
        opened: Callable[[], Collection[str]] = tuple,
        holds_secret: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """`readable` paths are exempt from every secret rule, and `opened` ones from the closed."""
        self.rules = list(rules)
        self._readable = readable
        self._opened = opened
        self._holds_secret = holds_secret

    def with_rules(self, rules: Iterable[PathRule]) -> "PathPolicy":
        """Return a policy with other rules, and the same exemptions."""
        return PathPolicy(rules, self._readable, self._opened, self._holds_secret)

    def with_protected(self, artifacts: Mapping[str, str]) -> "PathPolicy":
        """Return the policy with protected artifacts added, given as the reason for each path."""
        added = [PathRule(PROTECTED, glob.escape(path), why) for path, why in artifacts.items()]
        return self.with_rules([*added, *self.rules]) if added else self

    def refusal(self, path: PurePath, operation: Operation) -> PathRule | None:
        """Return the first rule against an operation. Deleting a folder deletes what is inside."""
        if (first := self.rule_against(str(path), operation)) or operation != "delete":
            return first
        folder = f"{glob.escape(str(path))}/"
        inside = (rule for rule in self.rules if rule.pattern.startswith(folder))
        return next((rule for rule in inside if "**" not in rule.pattern), None)

    def rule_against(self, path: str, operation: Operation) -> PathRule | None:
        """Return the first rule against an operation on just this path."""
        against = (r for r in self.fitting(path) if operation in _REFUSED_OPERATIONS[r.key])
        return next((rule for rule in against if self.holds(rule, path)), None)

    def is_hidden(self, path: PurePath) -> bool:
        return self.refusal(path, "read") is not None

    def fitting(self, path: str) -> Iterator[PathRule]:
        """Yield the rules whose patterns fit a path."""
        has_part = map(path.casefold().__contains__, self._literal_parts)
        possible = compress(self.rules, has_part) if path.isascii() else self.rules
        return (rule for rule in possible if _expression(rule).match(path))

    def is_exempt(self, path: str) -> bool:
        """Tell whether the user has made a path readable, whatever the secret rules say."""
        return any(PurePath(path).is_relative_to(each) for each in self._readable)

    def holds(self, rule: PathRule, path: str) -> bool:
        """Tell whether a rule holds for a path that it fits."""
        if rule.key != SECRET:
            return True
        if self.is_exempt(path):
            return False
        if rule.mask == "closed" and (closed := _expression(rule).match(path)):
            opened = self._opened()
            steps = (path, *map(str, PurePath(path).parents))
            return not any(s in opened for s in steps if len(s) >= len(closed[0].rstrip("/")))
        if rule.mask == "content":
            return not _NOT_SECRET.match(path) and self._holds_secret(path)
        return not (rule.files_only and _NOT_SECRET.match(path))

    def closed_and_shown(self, granted: Iterable[Path]) -> tuple[list[Path], list[Path]]:
        """Return the closed paths, and what is open inside them or inside a secret folder."""
        opened = {*self._opened(), *map(str, granted)}
        named = {name for rule in self.rules if rule.mask == "closed" for name in rule.existing()}
        readable = tuple(f"{each}/" for each in self._readable)
        closed = [name for name in named - opened if not f"{name}/".startswith(readable)]
        folders = tuple(f"{name}/" for name in closed)
        inside = (path for path in opened if path.startswith(folders) and os.path.lexists(path))
        shown = [path for path in inside if not self._secrets.rule_against(path, "read")]
        real = (name for name in closed if not os.path.islink(name))  # noqa: PTH114
        return list(map(as_path, sorted(real))), [*map(as_path, sorted(shown)), *self._readable]

    @cached_property
    def _secrets(self) -> "PathPolicy":
        return self.with_rules(r for r in self.rules if r.key == SECRET and r.mask != "closed")

    def has_masked_name(self, names: str) -> bool:
        """Tell quickly whether any of a folder's names, joined, might fit a rule at any depth."""
        return not names.isascii() or any(
            map(names.casefold().__contains__, self._masked_name_parts)
        )

    @cached_property
    def _masked_name_parts(self) -> set[str]:
        deep = (rule for rule in self.rules if rule.mask != "never" and "**" in rule.pattern)
        parts = {_literal_part(rule.pattern.rpartition("/")[2]) for rule in deep}
        return {part for part in parts if sum(map(part.__contains__, parts)) == 1}

    @cached_property
    def _literal_parts(self) -> list[str]:
        """For each rule, text that a path must hold to fit it. That spares most expressions."""
        return [_literal_part(rule.pattern) for rule in self.rules]


@cache
def _expression(rule: PathRule) -> re.Pattern[str]:
    pieces = re.split(r"(\[[*?[]\]|/\*\*(?=/)|\*+|\?)", rule.pattern)
    wild = {"/**": "(?:/.*)?", "?": "[^/]"}
    body = "".join(
        re.escape(piece[1] if at % 2 else piece)
        if not at % 2 or piece[0] == "["
        else wild.get(piece, "[^/]*")
        for at, piece in enumerate(pieces)
    )
    return re.compile(body + ("$" if rule.files_only else "(?:/|$)"), re.IGNORECASE | re.DOTALL)


@cache
def _literal_part(pattern: str) -> str:
    """Return the longest stretch of a glob, after any `**`, that is ASCII and has no wildcard."""
    stretches = re.split(r"\[[*?[]\]|[*?]|[^\0-\x7f]", pattern.rpartition("**")[2])
    return max(stretches, key=len).casefold()


def has_secret_name(path: PurePath) -> bool:
    """Tell whether a project's file has a name that suggests a secret."""
    names = f"{_SECRET_NAMES} {_PERHAPS_SECRET} {_KEY_NAMES}"
    rules = _built_in_rules(SECRET, "/**", names, files_only=True)
    return PathPolicy(rules).is_hidden(PurePath("/", path))


def may_be_secret(path: PurePath) -> bool:
    """Judge a file by its name and its folders alone, with more suspicion than for a project's."""
    names = f"{_SECRET_NAMES} {_PERHAPS_SECRET} {_KEY_NAMES} {_HOME_SECRETS} credentials*"
    return PathPolicy(_built_in_rules(SECRET, "/**", names)).is_hidden(PurePath("/", path))


def path_rules(root: Path, home: Path, own: Paths, files: Sequence[SafetyFile]) -> list[PathRule]:
    """Return the rules of the safety files, then the built-in ones."""
    rules = [
        PathRule(key, _absolute_glob(entry, file.base, home), str(file.path), _mask_mode(key))
        for file in files
        for key, entries in file.rules.path_lists.items()
        for entry in entries
    ]
    rules += (  # for what reads without a call, such as the code index
        PathRule(SECRET, glob.escape(str(root)), str(file.path), "never")
        for file in files
        if file.unreadable
    )
    here, at_home, config = (glob.escape(str(each)) for each in (root, home, own.config))
    rules += _built_in_rules(SECRET, config, "credentials.yaml settings.yaml .cache keys")
    rules += _built_in_rules(SECRET, glob.escape(str(own.state)), "snapshots")
    rules += _built_in_rules(SECRET, "/**", "credentials.yaml", files_only=True)
    rules += _built_in_rules(SECRET, "/**", ".git/config", "never")  # git itself must read it
    for folder in own.roots:
        if not root.is_relative_to(folder):
            rules.append(PathRule("readOnlyPaths", glob.escape(str(folder)), BUILT_IN))
    rules += map(_closed_rule, own.roots)
    if any(file.rules.disable_default_path_policy for file in files):
        return rules
    system = " ".join(each[1:] for each in _SYSTEM_FOLDERS.split() if not root.is_relative_to(each))
    return [
        *rules,
        *_built_in_rules(SECRET, at_home, _HOME_SECRETS),
        *_built_in_rules(SECRET, "/**", _SECRET_NAMES, files_only=True),
        *_built_in_rules(SECRET, "/**", _PERHAPS_SECRET, "untracked", files_only=True),
        *_built_in_rules(SECRET, "/**", _SECRET_BY_CONTENT, "content", files_only=True),
        *_built_in_rules(SECRET, at_home, _HOME_SECRETS_BY_CONTENT, "content", files_only=True),
        *_built_in_rules("readOnlyPaths", "", system, "never"),
        *_built_in_rules("readOnlyPaths", at_home, _SHELL_FILES),
        *_built_in_rules("readOnlyPaths", here, "dist target venv", "never"),
        *_built_in_rules(
            "readOnlyPaths", f"{here}/**", "node_modules .venv *.min.js *.min.css", "never"
        ),
        *_built_in_rules("noWritePaths", here, _AGENT_FOLDERS),
        *_built_in_rules("noWritePaths", at_home, _AGENT_FOLDERS),
        *_built_in_rules(
            "noDeletePaths", here, ".git README README.* LICENSE* COPYING* NOTICE", "never"
        ),
        *_built_in_rules(
            "noDeletePaths", here, "PATENTS CITATION.cff AGENTS.md CLAUDE.md", "never"
        ),
        *_built_in_rules(SECRET, at_home, ".*", "closed"),
        *map(_closed_rule, _moved_dot_entries(root, home)),
    ]


def xdg_folders(home: Path) -> dict[str, Path]:
    """Return the folders that the user has moved by a variable, by their usual names."""
    given = {name: Path(os.environ.get(variable, "")) for name, variable in _XDG_VARIABLES.items()}
    return {
        name: path for name, path in given.items() if path.is_absolute() and path != home / name
    }


def _moved_dot_entries(root: Path, home: Path) -> Iterator[Path]:
    """Yield where dot entries really are, if a link or a variable has them somewhere else."""
    moved = list(xdg_folders(home).values())
    with suppress(OSError), os.scandir(home) as entries:
        moved += [Path(e.path) for e in entries if e.name.startswith(".") and e.is_symlink()]
    shared = [*_SYSTEM_FOLDERS.split(), "/dev", "/proc", str(root)]
    for place in map(Path, map(os.path.realpath, moved)):
        is_wide = home.is_relative_to(place) or str(place) in ("/tmp", "/var/tmp")
        if not (is_wide or any(map(place.is_relative_to, shared))):
            yield place


def _closed_rule(path: Path) -> PathRule:
    return PathRule(SECRET, glob.escape(str(path)), BUILT_IN, "closed")


def _built_in_rules(
    key: str, folder: str, names: str, mask: MaskMode = "always", *, files_only: bool = False
) -> list[PathRule]:
    start = folder.rstrip("/")
    return [PathRule(key, f"{start}/{n}", BUILT_IN, mask, files_only) for n in names.split()]


def _mask_mode(key: str) -> MaskMode:
    return "never" if key == "noDeletePaths" else "always"


def _absolute_glob(entry: str, base: Path, home: Path) -> str:
    """Turn an entry into an absolute glob. As in .gitignore, a bare name fits at any depth."""
    entry = entry.strip()
    first, _, rest = entry.partition("/")
    if first == "~" or os.path.expanduser(first) != first:  # noqa: PTH111
        base = home if first == "~" else Path(first).expanduser().resolve()
        entry = f"./{rest}"
    entry = re.sub(r"(?<=[^*])/\*\*/?$", "/.", entry)  # one mount covers all in a folder
    name = entry.rstrip("/")
    gap = "" if "/" in name or name in (".", "..") else "**"
    return os.path.normpath(PurePath(glob.escape(str(base)), gap, entry.replace("[", "[[]")))
