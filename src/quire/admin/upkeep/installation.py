"""How this Quire was installed, as its metadata tells (PEP 376 and PEP 610)."""

import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec
from packaging.requirements import Requirement

from quire.core.records import Record
from quire.core.version import VERSION

NAME = "quire"
_PACKAGE = Path(__file__).resolve().parents[2]


class _Repository(msgspec.Struct, frozen=True):
    vcs: str
    commit_id: str


class _Folder(msgspec.Struct, frozen=True):
    editable: bool = False


class InstallSource(msgspec.Struct, frozen=True):
    """`direct_url.json`. With neither kind of info, the URL is of a wheel or an archive."""

    url: str
    vcs_info: _Repository | None = None
    dir_info: _Folder | None = None
    subdirectory: str | None = None

    @property
    def path(self) -> Path:
        return Path(unquote(urlsplit(self.url).path))


class Installation(Record, frozen=True):
    """`installer` is None where the running code is not that of an installed package."""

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


def installation() -> Installation:
    """Describe the copy that is running, afresh, and never another that is on the path."""
    for package in metadata.distributions(name=NAME):
        site = Path(str(package.locate_file(""))).resolve()
        found = Installation(package.version, site, _installer(package), _origin(package))
        home = found.checkout.resolve() if found.checkout else site / NAME
        if _PACKAGE.is_relative_to(home):
            offered = package.metadata.get_all("Provides-Extra") or ()
            extras = tuple(extra for extra in offered if _has_extra(package, extra))
            return msgspec.structs.replace(found, extras=extras)
    return Installation(VERSION, _PACKAGE.parent)


def _installer(package: metadata.Distribution) -> str:
    """pipx and `uv tool` work through pip or uv, and leave their own mark in the virtualenv."""
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return "pipx"
    if Path(sys.prefix, "uv-receipt.toml").exists():
        return "uv tool"
    return (package.read_text("INSTALLER") or "").strip() or "an unknown installer"


def _origin(package: metadata.Distribution) -> InstallSource | None:
    try:
        return msgspec.json.decode(package.read_text("direct_url.json") or "", type=InstallSource)
    except msgspec.DecodeError:
        return None


def _has_extra(package: metadata.Distribution, extra: str) -> bool:
    """pip keeps no record of extras, so one counts as installed when all that it adds is."""
    for needed in _added_by(package, extra):
        installed = next(iter(metadata.distributions(name=needed.name)), None)
        if installed is None or not all(_has_extra(installed, each) for each in needed.extras):
            return False
    return True


def _added_by(package: metadata.Distribution, extra: str) -> Iterator[Requirement]:
    for needed in map(Requirement, package.requires or ()):
        marker = needed.marker
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            yield needed
