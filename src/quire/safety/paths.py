"""The path policies: what may not be read, written or deleted."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePath
from typing import Literal

from quire.core.records import Record
from quire.settings.paths import Paths
from quire.settings.safety_file import SafetyFile

Operation = Literal["read", "write", "delete"]
MaskMode = Literal["always", "untracked", "never"]

SECRET = "zeroAccessPaths"
PROTECTED = "protectedArtifact"

_REFUSED_OPERATIONS: dict[str, tuple[Operation, ...]] = {
    SECRET: ("read", "write", "delete"),
    PROTECTED: ("write", "delete"),
    "readOnlyPaths": ("write", "delete"),
    "noWritePaths": ("write", "delete"),
    "noDeletePaths": ("delete",),
}
_SECRET_NAMES = ".env .env.local .netrc .pgpass .git-credentials"
# Projects commit such files on purpose, and git and their tests must then be able to read them.
_PERHAPS_SECRET = """.env.* .npmrc .pypirc id_rsa id_ecdsa id_ed25519 secrets.yaml secrets.yml
    *.tfstate *.tfstate.backup *service-account*.json *service_account*.json *.pem *.key *.p12
    *.pfx *.keytab dump.sql backup.sql *.dump.sql"""
_NOT_SECRET = re.compile(r"(?i).*/(\.env\.(example|sample|template|dist)|cacert\.pem)$")
_HOME_SECRETS = """.ssh .gnupg .aws .azure .kube .docker .netrc .npmrc .pypirc .pgpass .globus
    .git-credentials .password-store .config/gcloud .config/gh .config/rclone
    .config/git/credentials .cargo/credentials* .cache/huggingface/*token* .local/share/keyrings
    .claude/.credentials.json .codex/auth.json .config/clio-coder/credentials.yaml"""
_SHELL_FILES = """.bashrc .bash_profile .bash_login .profile .zshrc .zshenv .zprofile .cshrc .tcshrc
    .*_history .gitconfig .config/git .config/fish"""
_AGENT_FOLDERS = """.agents .antigravity .claude .clio-coder .codex .config/opencode .copilot
    .cursor .gemini .github/skills .opencode .pi"""
_SYSTEM_FOLDERS = "/etc /usr /bin /sbin /lib /lib64 /boot /sys"


class PathRule(Record, frozen=True):
    """A rule on a path. `pattern` is an absolute glob for a subtree, with `**` for any folders.

    `mask` says when the sandbox enforces the rule too: `untracked` spares what git holds as it is.
    """

    key: str
    pattern: str
    origin: str
    mask: MaskMode = "always"
    files_only: bool = False

    @property
    def expression(self) -> str:
        """The pattern as a regular expression."""
        pieces = re.split(r"(\[[*?[]\]|/\*\*(?=/)|\*+|\?)", self.pattern)
        wild = {"/**": "(?:/.*)?", "?": "[^/]"}
        body = "".join(
            re.escape(piece[1] if at % 2 else piece)
            if not at % 2 or piece[0] == "["
            else wild.get(piece, "[^/]*")
            for at, piece in enumerate(pieces)
        )
        return body + ("$" if self.files_only else "(?:/|$)")


class PathPolicy:
    """A set of rules on resolved paths. Letter case is ignored, as some file systems ignore it."""

    def __init__(self, rules: Iterable[PathRule], readable: Sequence[Path] = ()) -> None:
        self.rules = list(rules)
        self._readable = readable

    def with_protected(self, artifacts: Mapping[str, str]) -> "PathPolicy":
        """Return the policy with protected artifacts added, given as the reason for each path."""
        added = [PathRule(PROTECTED, glob.escape(path), why) for path, why in artifacts.items()]
        return PathPolicy([*added, *self.rules], self._readable) if added else self

    def refusal(self, path: PurePath, operation: Operation) -> PathRule | None:
        """Return the first rule against an operation. Deleting a folder deletes what is inside."""
        for rule in self.matching(str(path)):
            if operation in _REFUSED_OPERATIONS[rule.key]:
                return rule
        if operation != "delete":
            return None
        folder = f"{glob.escape(str(path))}/"
        inside = (rule for rule in self.rules if rule.pattern.startswith(folder))
        return next((rule for rule in inside if "**" not in rule.pattern), None)

    def is_hidden(self, path: PurePath) -> bool:
        return self.refusal(path, "read") is not None

    def matching(self, path: str) -> Iterator[PathRule]:
        folded = path.casefold() if path.isascii() else None
        possible = [rule for part, rule in self._literal_parts if folded is None or part in folded]
        readable = possible and any(PurePath(path).is_relative_to(each) for each in self._readable)
        for rule in possible:
            spared = readable or (rule.files_only and _NOT_SECRET.match(path))
            is_match = re.match(rule.expression, path, re.IGNORECASE | re.DOTALL)
            if is_match and not (spared and rule.key == SECRET):
                yield rule

    def has_masked_name(self, names: str) -> bool:
        """Tell quickly whether any of a folder's names, joined, might fit a rule at any depth."""
        folded = names.casefold()
        return not names.isascii() or any(each in folded for each in self._masked_name_parts)

    @cached_property
    def _masked_name_parts(self) -> set[str]:
        deep = (rule for rule in self.rules if rule.mask != "never" and "**" in rule.pattern)
        return {_literal_part(rule.pattern.rpartition("/")[2]) for rule in deep}

    @cached_property
    def _literal_parts(self) -> list[tuple[str, PathRule]]:
        """Each rule, with text that a path must hold to fit it. That spares most expressions."""
        return [(_literal_part(rule.pattern), rule) for rule in self.rules]


def _literal_part(pattern: str) -> str:
    """Return the longest stretch of a glob, after any `**`, that is ASCII and has no wildcard."""
    stretches = re.split(r"\[[*?[]\]|[*?]|[^\0-\x7f]", pattern.rpartition("**")[2])
    return max(stretches, key=len).casefold()


def has_secret_name(path: PurePath) -> bool:
    """Tell whether the tools would hide a project's file for its name."""
    rules = _built_in_rules(SECRET, "/**", f"{_SECRET_NAMES} {_PERHAPS_SECRET}", files_only=True)
    return PathPolicy(rules).is_hidden(PurePath("/", path))


def may_be_secret(path: PurePath) -> bool:
    """Judge a file by its name and its folders alone, with more suspicion than for a project's."""
    names = f"{_SECRET_NAMES} {_PERHAPS_SECRET} {_HOME_SECRETS} credentials*"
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
    rules += _built_in_rules(SECRET, config, "credentials.yaml settings.yaml keys")
    rules += _built_in_rules(SECRET, glob.escape(str(own.state)), "snapshots")
    rules += _built_in_rules(SECRET, "/**", "credentials.yaml", files_only=True)
    rules += _built_in_rules(SECRET, "/**", ".git/config", "never")  # git itself must read it
    for folder in own.roots:
        if not root.is_relative_to(folder):
            rules.append(PathRule("readOnlyPaths", glob.escape(str(folder)), "built in"))
    if any(file.rules.disable_default_path_policy for file in files):
        return rules
    system = " ".join(each[1:] for each in _SYSTEM_FOLDERS.split() if not root.is_relative_to(each))
    return [
        *rules,
        *_built_in_rules(SECRET, at_home, _HOME_SECRETS),
        *_built_in_rules(SECRET, "/**", _SECRET_NAMES, files_only=True),
        *_built_in_rules(SECRET, "/**", _PERHAPS_SECRET, "untracked", files_only=True),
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
    ]


def _built_in_rules(
    key: str, folder: str, names: str, mask: MaskMode = "always", *, files_only: bool = False
) -> list[PathRule]:
    start = folder.rstrip("/")
    return [PathRule(key, f"{start}/{n}", "built in", mask, files_only) for n in names.split()]


def _mask_mode(key: str) -> MaskMode:
    return "never" if key == "noDeletePaths" else "always"


def _absolute_glob(entry: str, base: Path, home: Path) -> str:
    """Turn an entry into an absolute glob. As in .gitignore, a bare name fits at any depth."""
    entry = entry.strip()
    first, _, rest = entry.partition("/")
    if first == "~" or os.path.expanduser(first) != first:  # noqa: PTH111
        base = home if first == "~" else Path(first).expanduser().resolve()
        entry = f"./{rest}"
    name = entry.rstrip("/")
    gap = "" if "/" in name or name in (".", "..") else "**"
    return os.path.normpath(PurePath(glob.escape(str(base)), gap, entry.replace("[", "[[]")))
