"""The environment that child processes get."""

import os
import sys
from collections.abc import Collection
from pathlib import Path

from quire.workspace.files import real_path

_NON_INTERACTIVE = {
    "AI_AGENT": "quire",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "false",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    "SSH_ASKPASS_REQUIRE": "never",
}
_INSTALLERS = frozenset({"quire", "pip", "setuptools", "wheel", "uv"})


def user_environment(project: Path) -> dict[str, str]:
    """Return the user's environment, without Quire's own virtualenv and with prompts off."""
    environment = dict(os.environ) | _NON_INTERACTIVE
    prefix = Path(sys.prefix)
    if _is_only_for_quire(prefix, project):
        if Path(environment.get("VIRTUAL_ENV", "")) == prefix:
            del environment["VIRTUAL_ENV"]
        folders = environment.get("PATH", os.defpath).split(os.pathsep)
        environment["PATH"] = os.pathsep.join(f for f in folders if Path(f) != prefix / "bin")
    return environment


def trusted_search_path(project: Path) -> str:
    """Return the `PATH` for Quire's own programs, without folders that the project can write."""
    folders = [Path(folder) for folder in os.get_exec_path()]
    if project in (Path.home(), Path("/")):  # all the user's programs would be left out
        return os.pathsep.join(str(folder) for folder in folders if folder.is_absolute())
    safe = (f for f in folders if f.is_absolute() and not real_path(f).is_relative_to(project))
    return os.pathsep.join(map(str, safe))


def secret_variables(keys: Collection[str]) -> set[str]:
    """Return the variables that hold a credential, or one of these keys.

    A proxy's address is not among them: a command that may use the network cannot do without it.
    """
    from quire.workspace.secrets.names import secrets_of_variable

    return {
        name
        for name, value in os.environ.items()
        if value in keys
        or (secrets_of_variable(name, value) and not name.lower().endswith("_proxy"))
    }


def _is_only_for_quire(prefix: Path, project: Path) -> bool:
    """Tell whether the virtualenv is outside the project and holds only Quire and installers."""
    import sysconfig

    if sys.prefix == sys.base_prefix or prefix.resolve().is_relative_to(project):
        return False
    requested = Path(sysconfig.get_path("purelib")).glob("*.dist-info/REQUESTED")
    return all(path.parent.name.partition("-")[0].lower() in _INSTALLERS for path in requested)
