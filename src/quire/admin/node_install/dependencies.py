"""The packages that Quire needs on a node: those installed here, or wheels of the same versions."""

import hashlib
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib.metadata import Distribution, distribution, distributions
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name

from quire.admin.node_install.pythons import NodePython
from quire.core.errors import QuireError
from quire.core.process import Launch, Runner
from quire.core.text import format_count, format_list, one_line
from quire.workspace.capture import OutputCapture

_DOWNLOAD_SECONDS = 1_800
_UV_GLIBC_MINORS = (17, 28, *range(31, 41))
_OFFLINE = re.compile(r"(?i)connect|name resolution|dns error|timed out|certificate|proxy")


def dependencies_id() -> str:
    """Return a hash of the versions of Quire's dependencies here."""
    pins = sorted({f"{r.name}=={p and p.version}" for r, p in _needed({}, _installed())})
    return hashlib.sha256(" ".join(pins).encode()).hexdigest()[:8]


def to_download(python: NodePython, have: Mapping[str, Distribution] | None = None) -> list[str]:
    """Return the requirements for which there is no package here that suits this Python.

    Each names the version here, unless that version does not support the node's Python.
    """
    supported = python.wheel_tags
    pins = set()
    for wanted, package in _needed(python.markers, have or _installed()):
        if not (package and python.release in _pythons_of(package)):
            pins.add(f"{wanted.name}{wanted.specifier}")
        elif not _can_be_copied(package, supported):
            pins.add(f"{wanted.name}=={package.version}")
    return sorted(pins)


async def gather_dependencies(
    python: NodePython, folder: Path, runner: Runner, say: Callable[[str], object]
) -> list[Distribution]:
    """Return all that Quire needs, after downloading into `folder` what does not fit the node."""
    have = dict(_installed())
    fetched: set[str] = set()
    while pins := [pin for pin in to_download(python, have) if _name(pin) not in fetched]:
        names = set(map(_name, pins))
        say(f"Downloading {format_count(len(names), 'wheel')} for {python}.")
        target = folder / str(len(fetched))
        try:
            await _download(python, pins, target, runner)
        except QuireError:
            if to_download(replace(python, version=(*python.version[:2], 999)), have):
                raise
            say(
                f"Warning: {format_list(sorted(names), 5)} ask for a later patch release than "
                f"Python {python.release}, and no older versions could be downloaded. Those here "
                "are sent, and may meet bugs in that Python. Give the node a newer one."
            )
            break
        have |= _by_name(distributions(path=[str(target)]))
        fetched |= names
    return list(dict.fromkeys(package for _, package in _needed(python.markers, have) if package))


def _name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _pythons_of(package: Distribution) -> SpecifierSet:
    return SpecifierSet(",".join(package.metadata.get_all("Requires-Python") or ()))


def _can_be_copied(package: Distribution, supported: set[Tag]) -> bool:
    """Tell whether an installed package is a whole wheel of one of these tags."""
    named = re.findall(r"(?m)^Tag: (\S+)", package.read_text("WHEEL") or "")
    is_of_system = (package.read_text("INSTALLER") or "").strip() in ("conda", "debian", "rpm")
    is_editable = re.search(r'"editable":\s*true', package.read_text("direct_url.json") or "")
    fits = any(supported & parse_tag(tag) for tag in named)
    return fits and bool(package.read_text("RECORD")) and not (is_of_system or is_editable)


@cache
def _installed() -> dict[str, Distribution]:
    return _by_name(distributions())


def _by_name(packages: Iterable[Distribution]) -> dict[str, Distribution]:
    """Index packages. Of two with one name, the first is the one that is imported."""
    named = ((each.metadata.get_all("Name"), each) for each in reversed(list(packages)))
    return {canonicalize_name(names[0]): each for names, each in named if names}


def _needed(
    markers: Mapping[str, str], have: Mapping[str, Distribution]
) -> Iterator[tuple[Requirement, Distribution | None]]:
    """Yield each requirement of Quire and its dependencies, without extras, and what meets it."""
    seen: set[tuple[str, str]] = set()
    pending = [(distribution("quire"), "")]
    while pending:
        parent, extra = pending.pop()
        for wanted in map(Requirement, parent.requires or ()):
            if wanted.marker and not wanted.marker.evaluate({**markers, "extra": extra}):
                continue
            wanted.name = canonicalize_name(wanted.name)
            yield wanted, (package := have.get(wanted.name))
            for each in ("", *wanted.extras):
                if package and (wanted.name, each) not in seen:
                    seen.add((wanted.name, each))
                    pending.append((package, each))


async def _download(python: NodePython, pins: list[str], target: Path, runner: Runner) -> None:
    common = ["--quiet", "--no-deps", "--only-binary=:all:", f"--target={target}"]
    argv = [*_installer(python), *common, f"--python-version={python.release}", *pins]
    output = OutputCapture()
    try:
        if await runner.run(Launch(argv, target.parent, _DOWNLOAD_SECONDS), output) == 0:
            return
    except TimeoutError:
        output(b"It timed out.")
    raise QuireError(explain_download(python, output.text))


def explain_download(python: NodePython, said: str) -> str:
    """Give the cause and the remedy of a failed download, from what pip or uv printed."""
    details = one_line(re.sub(r"\(from versions: .*\)", "", said)[-500:], 500)
    if _OFFLINE.search(said):
        return (
            f"The node has {python}, which needs wheels that are not installed here, and the "
            f"package index cannot be reached. Try again with a network. {details}"
        )
    if python.machine not in ("x86_64", "aarch64", "arm64"):
        cause = f"Few wheels are published for its processor, {python.machine}."
    elif python.glibc_minor and python.glibc_minor < 28:
        cause = f"Its C library, {python.libc}, is older than the 2.28 that most wheels need."
    else:
        cause = "If this machine's Python is of another version, give the node that version."
    return (
        f"A dependency has no wheel, at the version installed here, for the node's {python}. "
        f"{cause} Install here a version of it that has one, or install Quire on the node yourself "
        f"and set the node's `entry`. {details}"
    )


def _installer(python: NodePython) -> list[str]:
    """Return the start of a command of the user's pip or uv that installs for another platform."""
    own_pip = [sys.executable, "-m", "pip"] if find_spec("pip") else None
    if not own_pip and (uv := shutil.which("uv")):
        machine = "aarch64" if python.machine == "arm64" else python.machine
        system = "apple-darwin" if python.macos else "unknown-linux-musl"
        if minor := python.glibc_minor:
            system = f"manylinux_2_{max((n for n in _UV_GLIBC_MINORS if n <= minor), default=17)}"
        flags = f"--python={sys.executable}", f"--python-platform={machine}-{system}"
        return [uv, "pip", "install", *flags]
    if pip := own_pip or [*filter(None, map(shutil.which, ("pip3", "pip")))][:1]:
        platforms = (f"--platform={each}" for each in python.platforms)
        kind = "--implementation=cp", f"--abi={python.abi}"
        return [*pip, "install", "--no-compile", "--no-user", *kind, *platforms]
    raise QuireError(
        f"The node has {python}, which needs wheels that are not installed here. "
        "Install pip or uv on this machine, to download them."
    )
