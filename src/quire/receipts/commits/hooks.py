"""Git hooks that attribute the agent's own commits, installed through the environment alone.

They apply only to the project's repositories, so a test suite's scratch ones are left alone. If
their folder goes missing, so does the setting that names it, and git runs its usual hooks.
"""

import errno
import os
import re
from functools import cache, lru_cache
from pathlib import Path

from quire.receipts.commits.trailers import IDENTITY, roles_for
from quire.settings.paths import Paths
from quire.settings.schema import Attribution
from quire.storage.saving import save_atomically
from quire.workspace.files import digest, real_path
from quire.workspace.git import common_folder, git_folder

# Left out are push-to-checkout and proc-receive, whose mere presence changes what git does. They
# run on the receiving side of a push, which git gives an environment without these settings.
_HOOK_NAMES = """applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit
    prepare-commit-msg commit-msg post-commit pre-rebase post-checkout post-merge pre-push
    pre-receive update post-receive post-update reference-transaction pre-auto-gc post-rewrite
    sendemail-validate p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit
    post-index-change"""
_CONFIG = "quire-hooks.config"

ROLES_VARIABLE = "QUIRE_ROLES"


def attributing_environment(
    paths: Paths, root: Path, attribution: Attribution, *, is_delegate: bool
) -> dict[str, str]:
    """Return what to add to a command's environment, or raise `OSError`.

    A Quire that another has started, as its delegate, claims no more than that one allows.
    """
    if not attribution.git_commits:
        return {}
    config = _install_hooks(paths.git_hooks) / _CONFIG
    folders = [f"{root}/"]
    if git := git_folder(root):
        common = real_path(common_folder(git))
        folders += [str(common), f"{common}/"]
    given = os.environ.get("GIT_CONFIG_COUNT", "")
    first = int(given) if given.isdecimal() else 0
    roles = roles_for(attribution, assisted=True, authored=not is_delegate)
    allowed = os.environ.get(ROLES_VARIABLE, "").split() or roles
    environment = {
        ROLES_VARIABLE: " ".join(role for role in roles if role in allowed),
        "QUIRE_IDENTITY": IDENTITY,
        "GIT_CONFIG_COUNT": str(first + len(folders)),
    }
    inherited = (f"GIT_CONFIG_VALUE_{number}" for number in range(first))
    environment |= {v: os.devnull for v in inherited if os.environ.get(v, "").endswith(_CONFIG)}
    for number, folder in enumerate(folders, start=first):
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", folder).replace("\n", "?")
        environment[f"GIT_CONFIG_KEY_{number}"] = f"includeIf.gitdir:{pattern}.path"
        environment[f"GIT_CONFIG_VALUE_{number}"] = str(config)
    return environment


def _install_hooks(parent: Path) -> Path:
    """Write the hooks that are missing or were overwritten, and return their folder.

    The folder is named after the script, so that several versions of Quire can be at work.
    """
    folder = parent / digest(_script())
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    quoted = re.sub(r'["\\]', r"\\\g<0>", str(folder)).replace("\n", r"\n")
    config = os.fsencode(f'[core]\nhooksPath = "{quoted}"\n')
    contents = dict.fromkeys(_HOOK_NAMES.split(), _script()) | {_CONFIG: config}
    for name, content in contents.items():
        if not _has_content(f"{folder}/{name}", content):
            path = folder / name
            if path.is_symlink():  # to the user's own file, which must not be written
                path.unlink(missing_ok=True)
            save_atomically(path, content, lambda draft: draft.chmod(0o500), sync=False)
    if not os.access(folder / "pre-commit", os.X_OK):  # git would then run no hook at all
        raise PermissionError(errno.EACCES, "programs cannot be run from there", str(folder))
    return folder


def _has_content(path: str, content: bytes) -> bool:
    try:
        status = os.stat(path)  # noqa: PTH116
        is_as_long = status.st_size == len(content)
        return is_as_long and _read_version(path, status.st_ino, status.st_ctime_ns) == content
    except OSError:
        return False


@lru_cache(maxsize=64)
def _read_version(path: str, *_version: int) -> bytes:
    return Path(path).read_bytes()


@cache
def _script() -> bytes:
    return Path(__file__).with_name("hook.sh").read_bytes()
