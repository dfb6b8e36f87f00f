"""The commands with which pip, uv and pipx replace or remove this copy of Quire."""

import json
import shlex
import shutil
import site
import sys
import tomllib
from collections.abc import Sequence
from contextlib import aclosing
from importlib.util import find_spec
from pathlib import Path

from quire.admin.upkeep.installation import NAME, Installation
from quire.core.errors import QuireError
from quire.core.process import Launch
from quire.core.text import one_line
from quire.workspace.processes import Processes

Command = tuple[str, ...]

_PREFIX = Path(sys.prefix)
_PIP = (sys.executable, "-m", "pip")
_NOWHERE = Path("/")
"""Where installers run, so that no project's files configure them."""


class ManualStepError(QuireError):
    """Quire cannot do this itself. The message says what to run."""


def install_commands(installed: Installation, requirement: str) -> list[Command]:
    """Return what installs `requirement`, even where its version number has not changed."""
    anew = ("--reinstall-package", NAME)
    match installed.installer:
        case "pipx":
            record = json.loads((_PREFIX / "pipx_metadata.json").read_bytes())
            suffix = record["main_package"].get("suffix")
            named = [f"--suffix={suffix}"] if suffix else []
            return [("pipx", "install", "--force", *named, requirement)]
        case "uv tool":
            return [("uv", "tool", "install", *anew, *_companions(requirement), requirement)]
        case "uv":
            return [("uv", "pip", "install", "--python", sys.executable, *anew, requirement)]
    is_users = installed.site == Path(site.getusersitepackages()).resolve()
    install = (*_PIP, "install", *(["--user"] if is_users else []))
    # pip cannot be told to reinstall one package and still settle its dependencies.
    return [(*install, requirement), (*install, "--force-reinstall", "--no-deps", requirement)]


def removal_command(installed: Installation) -> Command:
    """Return what removes the package, or raise `ManualStepError`."""
    command = {
        "pipx": ("pipx", "uninstall", _PREFIX.name),
        "uv tool": ("uv", "tool", "uninstall", _PREFIX.name),
        "uv": ("uv", "pip", "uninstall", "--python", sys.executable, NAME),
        "pip": (*_PIP, "uninstall", "--yes", NAME),
        "conda": ("conda", "remove", "--prefix", sys.prefix, NAME),
    }.get(installed.installer or "")
    if checkout := installed.checkout:
        first = f"run `{shlex.join(command)}`, then " if command else ""
        raise ManualStepError(
            f"Quire runs from the checkout {checkout}. To remove it, {first}delete that folder."
        )
    if command is None:
        raise ManualStepError(
            f"Quire was put in {installed.site} by {installed.installer}. Remove it with that."
        )
    if installed.installer == "conda":
        raise ManualStepError(f"conda installed Quire. To remove it, run `{shlex.join(command)}`.")
    require_program([command])
    return command


def require_program(commands: Sequence[Command]) -> None:
    """Raise `ManualStepError` unless the installer that runs these commands is at hand."""
    is_pip = commands[0][: len(_PIP)] == _PIP
    program = "pip" if is_pip else commands[0][0]
    if not (find_spec(program) if is_pip else shutil.which(program)):
        line = " && ".join(map(shlex.join, commands))
        raise ManualStepError(
            f"{program} installed Quire but is missing. Get it, then run `{line}`."
        )


async def output_of(command: Command, timeout: float | None = None) -> str:
    """Run a command and return what it printed. A failure raises, with its last words."""
    # Without these, an installer might act on another copy, in its default folder.
    homes = {"PIPX_HOME": str(_PREFIX.parent.parent), "UV_TOOL_DIR": str(_PREFIX.parent)}
    launch, printed = Launch(command, _NOWHERE, timeout, homes), bytearray()
    try:
        async with aclosing(Processes(_NOWHERE)) as runner:
            status = await runner.run(launch, printed.extend)
    except TimeoutError:
        why = "it took too long"
    except FileNotFoundError:
        why = f"{command[0]} is not installed"
    else:
        text = printed.decode(errors="replace")
        if status == 0:
            return text
        why = one_line(" ".join(text.splitlines()[-6:]), 600).rstrip(".") or f"status {status}"
    raise QuireError(f"`{shlex.join(command)}` failed: {why}. Run it yourself to see more.")


def _companions(requirement: str) -> list[str]:
    """Repeat each `--with` of the last `uv tool install`, since uv removes any that is left out."""
    receipt = tomllib.loads((_PREFIX / "uv-receipt.toml").read_text())
    options = []
    for each in receipt["tool"]["requirements"][1:]:
        if each.keys() - {"name", "extras", "specifier"}:
            raise ManualStepError(
                f"Quire was installed with {each['name']}, in a way that it cannot repeat. "
                f"Run `uv tool install {shlex.quote(requirement)}` with the same --with options."
            )
        name = with_extras(each["name"], each.get("extras", ()))
        options += ["--with", name + each.get("specifier", "")]
    return options


def with_extras(name: str, extras: Sequence[str]) -> str:
    return f"{name}[{','.join(extras)}]" if extras else name
