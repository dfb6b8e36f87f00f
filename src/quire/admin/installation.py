"""How Quire was installed (PEP 376 and 610), and how pip, uv or pipx replaces or removes it."""

import json
import shlex
import shutil
import sys
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from site import getusersitepackages
from urllib.parse import unquote, urlsplit

import msgspec
from packaging.requirements import Requirement

from quire.core.errors import QuireError
from quire.core.process import Launch
from quire.core.records import Record
from quire.core.text import one_line
from quire.core.version import VERSION
from quire.workspace.processes import Processes

Command = tuple[str, ...]

NAME = "quire"
_PACKAGE = Path(__file__).resolve().parents[1]
_PREFIX = Path(sys.prefix)
_PIP = (sys.executable, "-m", "pip")
_NEUTRAL_FOLDER = Path("/")
"""Where installers run, so that no project's files configure them."""


class _VcsInfo(msgspec.Struct, frozen=True):
    vcs: str
    commit_id: str


class _DirInfo(msgspec.Struct, frozen=True):
    editable: bool = False


class InstallSource(msgspec.Struct, frozen=True):
    """A `direct_url.json`. With neither kind of info, the URL is of a wheel or an archive."""

    url: str
    vcs_info: _VcsInfo | None = None
    dir_info: _DirInfo | None = None
    subdirectory: str | None = None

    @property
    def path(self) -> Path:
        return Path(unquote(urlsplit(self.url).path))


class Installation(Record, frozen=True):
    """A copy of Quire. `installer` is None if its code is not that of an installed package."""

    version: str
    site: Path
    installer: str | None = None
    origin: InstallSource | None = None
    extras: tuple[str, ...] = ()

    @property
    def checkout(self) -> Path | None:
        """The source folder that Quire runs from, if it does."""
        if self.origin and self.origin.dir_info and self.origin.dir_info.editable:
            return self.origin.path
        if self.installer is None:
            return self.site.parent if self.site.name == "src" else self.site
        return None

    @property
    def commit(self) -> str | None:
        return self.origin.vcs_info.commit_id if self.origin and self.origin.vcs_info else None

    @property
    def label(self) -> str:
        return f"{self.version} (commit {self.commit[:8]})" if self.commit else self.version


def find_installation() -> Installation:
    """Describe the running copy, never another on the path, from freshly read metadata."""
    for package in metadata.distributions(name=NAME):
        site = Path(str(package.locate_file(""))).resolve()
        found = Installation(package.version, site, _find_installer(package), _read_source(package))
        home = found.checkout.resolve() if found.checkout else site / NAME
        if _PACKAGE.is_relative_to(home):
            offered = package.metadata.get_all("Provides-Extra") or ()
            extras = tuple(extra for extra in offered if _has_extra(package, extra))
            return msgspec.structs.replace(found, extras=extras)
    return Installation(VERSION, _PACKAGE.parent)


def _find_installer(package: metadata.Distribution) -> str:
    """Name the installer. pipx and `uv tool` use pip or uv, but leave a file in the virtualenv."""
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return "pipx"
    if Path(sys.prefix, "uv-receipt.toml").exists():
        return "uv tool"
    return (package.read_text("INSTALLER") or "").strip() or "an unknown installer"


def _read_source(package: metadata.Distribution) -> InstallSource | None:
    try:
        return msgspec.json.decode(package.read_text("direct_url.json") or "", type=InstallSource)
    except msgspec.DecodeError:
        return None


def _has_extra(package: metadata.Distribution, extra: str) -> bool:
    """Tell whether all that an extra requires is installed, since pip keeps no record of extras."""
    for requirement in _requirements_of_extra(package, extra):
        installed = next(iter(metadata.distributions(name=requirement.name)), None)
        if installed is None or not all(_has_extra(installed, each) for each in requirement.extras):
            return False
    return True


def _requirements_of_extra(package: metadata.Distribution, extra: str) -> Iterator[Requirement]:
    for requirement in map(Requirement, package.requires or ()):
        marker = requirement.marker
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            yield requirement


class ManualStepError(QuireError):
    """A step that Quire cannot take itself. The message says what to run."""


def install_commands(installed: Installation, requirement: str) -> list[Command]:
    """Return the commands that install `requirement`, even if its version has not changed."""
    reinstall = ("--reinstall-package", NAME)
    match installed.installer:
        case "pipx":
            record = json.loads((_PREFIX / "pipx_metadata.json").read_bytes())
            suffix = record["main_package"].get("suffix")
            suffix_option = [f"--suffix={suffix}"] if suffix else []
            return [("pipx", "install", "--force", *suffix_option, requirement)]
        case "uv tool":
            return [
                ("uv", "tool", "install", *reinstall, *_uv_with_options(requirement), requirement)
            ]
        case "uv":
            return [("uv", "pip", "install", "--python", sys.executable, *reinstall, requirement)]
    is_user_site = installed.site == Path(getusersitepackages()).resolve()
    install = (*_PIP, "install", *(["--user"] if is_user_site else []))
    # pip cannot be told to reinstall one package and still settle its dependencies.
    return [(*install, requirement), (*install, "--force-reinstall", "--no-deps", requirement)]


def removal_command(installed: Installation) -> Command:
    """Return the command that removes the package, or raise `ManualStepError`."""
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
    """Raise `ManualStepError` unless the installer that runs these commands is available."""
    is_pip = commands[0][: len(_PIP)] == _PIP
    program = "pip" if is_pip else commands[0][0]
    if not (find_spec(program) if is_pip else shutil.which(program)):
        line = " && ".join(map(shlex.join, commands))
        raise ManualStepError(
            f"{program} installed Quire but is missing. Get it, then run `{line}`."
        )


async def run_command(command: Command, timeout: float | None = None) -> str:
    """Run a command and return its output. If it fails, the error quotes its last lines."""
    # Without these, an installer might act on another copy, in its default folder.
    homes = {"PIPX_HOME": str(_PREFIX.parent.parent), "UV_TOOL_DIR": str(_PREFIX.parent)}
    launch = Launch(command, _NEUTRAL_FOLDER, timeout, homes)
    printed = bytearray()
    try:
        async with aclosing(Processes(_NEUTRAL_FOLDER)) as runner:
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


def _uv_with_options(requirement: str) -> list[str]:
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
