"""Hooks that attribute the agent's own commits, given to git through the environment alone.

They apply only to the project's repositories, so a test suite's scratch ones are left alone.
If their folder goes missing, so does the setting that names it, and git runs its usual hooks.
"""

import errno
import os
import re
import shutil
from functools import cache
from pathlib import Path

from quire.core.records import new_id
from quire.evidence.commits.trailers import IDENTITY, roles_for
from quire.settings.paths import Paths
from quire.settings.schema import Attribution
from quire.workspace.files import digest, real
from quire.workspace.git import common_folder, git_folder

# Left out are push-to-checkout and proc-receive, whose mere presence changes what git does. They
# run on the receiving side of a push, which git gives an environment without these settings.
_NAMES = """applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit
    prepare-commit-msg commit-msg post-commit pre-rebase post-checkout post-merge pre-push
    pre-receive update post-receive post-update reference-transaction pre-auto-gc post-rewrite
    sendemail-validate p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit
    post-index-change"""
_CONFIG = "quire-hooks.config"


def attributing_environment(paths: Paths, root: Path, attribution: Attribution) -> dict[str, str]:
    """Return what to add to a command's environment, or raise `OSError`."""
    if not attribution.git_commits:
        return {}
    config = _installed(paths.git_hooks) / _CONFIG
    folders = [f"{root}/"]
    if git := git_folder(root):
        common = real(common_folder(git))
        folders += [str(common), f"{common}/"]
    given = os.environ.get("GIT_CONFIG_COUNT", "")
    first = int(given) if given.isdecimal() else 0
    environment = {
        "QUIRE_ROLES": " ".join(roles_for(attribution, authored=True)),
        "QUIRE_IDENTITY": IDENTITY,
        "GIT_CONFIG_COUNT": str(first + len(folders)),
    }
    for number, folder in enumerate(folders, start=first):
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", folder).replace("\n", "?")
        environment[f"GIT_CONFIG_KEY_{number}"] = f"includeIf.gitdir:{pattern}.path"
        environment[f"GIT_CONFIG_VALUE_{number}"] = str(config)
    return environment


def _installed(parent: Path) -> Path:
    """Name the folder after its content and place, so that several versions can be at work."""
    folder = parent / digest(_script() + _NAMES.encode() + os.fsencode(parent))
    if not folder.exists():
        draft = parent / new_id()
        draft.mkdir(mode=0o700, parents=True)
        try:
            _fill(draft, folder)
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not folder.exists():  # else another Quire was quicker
                raise
    if not os.access(folder / "pre-commit", os.X_OK):  # git would then run no hook at all
        raise PermissionError(errno.EACCES, "programs cannot be run from there", str(folder))
    return folder


def _fill(draft: Path, folder: Path) -> None:
    for name in _NAMES.split():
        (draft / name).touch(mode=0o700)
        (draft / name).write_bytes(_script())
    quoted = re.sub(r'["\\]', r"\\\g<0>", str(folder)).replace("\n", r"\n")
    (draft / _CONFIG).write_bytes(os.fsencode(f'[core]\nhooksPath = "{quoted}"\n'))


@cache
def _script() -> bytes:
    return Path(__file__).with_name("hook.sh").read_bytes()
