"""The Pythons of a node: what each can run, and which is best."""

import platform
import re
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import metadata

import msgspec
from packaging import tags
from packaging.specifiers import SpecifierSet

from quire.core.errors import QuireError
from quire.core.records import Record
from quire.core.text import format_list
from quire.settings.schema import Node

_LEGACY_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class NodePython(Record, frozen=True):
    """A Python on a node, as `survey.sh` describes it.

    `library_path` is the `LD_LIBRARY_PATH` of one that does not start without it.
    """

    path: str
    version: tuple[int, int, int]
    implementation: str
    abi_flags: str
    system: str
    machine: str
    libc: str
    macos: str = ""
    lacks: tuple[str, ...] = ()
    library_path: str = ""

    def __str__(self) -> str:
        return f"Python {self.release} on {self.machine} with {self.libc or f'macOS {self.macos}'}"

    @property
    def release(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def series(self) -> str:
        return f"{self.version[0]}.{self.version[1]}"

    @property
    def abi(self) -> str:
        return f"cp{self.version[0]}{self.version[1]}{self.abi_flags}"

    @property
    def glibc_minor(self) -> int | None:
        found = re.match(r"glibc 2\.(\d+)", self.libc)
        return int(found[1]) if found else None

    @property
    def platforms(self) -> list[str]:
        """The platform tags of the published wheels that it can load, best first."""
        if self.macos:
            major, minor, *_ = map(int, f"{self.macos}.0".split("."))
            return list(tags.mac_platforms((major, minor), self.machine))
        if self.glibc_minor is None:
            return [f"musllinux_1_{minor}_{self.machine}" for minor in (2, 1)]
        minors = range(self.glibc_minor, 4, -1)
        names = (each for n in minors for each in (f"manylinux_2_{n}", _LEGACY_MANYLINUX.get(n)))
        return [f"{name}_{self.machine}" for name in names if name]

    @property
    def wheel_tags(self) -> set[tags.Tag]:
        """The tags that it can load. A wheel that was built here needs the same C library."""
        platforms = self.platforms
        if self.libc == " ".join(platform.libc_ver()):
            platforms.append(f"linux_{self.machine}")
        series = self.version[:2]
        return {
            *tags.cpython_tags(series, [self.abi], platforms),
            *tags.compatible_tags(series, f"cp{series[0]}{series[1]}", platforms),
        }

    @property
    def markers(self) -> dict[str, str]:
        """The values with which a requirement's marker is evaluated."""
        return {
            "python_version": self.series,
            "python_full_version": self.release,
            "implementation_version": self.release,
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "platform_system": self.system,
            "platform_machine": self.machine,
            "sys_platform": self.system.lower(),
        }

    @property
    def fault(self) -> str | None:
        """Why Quire cannot run on it, in words that follow its path."""
        if not _supported().contains(self.release):
            return f"is {self.release}"
        if self.implementation != "cpython":
            return f"is {self.implementation}"
        return f"was built without {format_list(self.lacks, 4)}" if self.lacks else None


def read_survey(output: str) -> list[NodePython]:
    lines = re.findall(r"(?m)@python (\{.*\})$", output)
    return list(dict.fromkeys(msgspec.json.decode(line, type=NodePython) for line in lines))


def choose_python(
    node: Node, found: Sequence[NodePython], downloads: Callable[[NodePython], int]
) -> NodePython:
    """Return the Python that needs the fewest downloads, and then the one nearest to this one.

    Raise `QuireError` if none will do.
    """
    if usable := [each for each in found if not each.fault]:
        own = sys.version_info.minor
        return min(
            usable,
            key=lambda p: (downloads(p), p.version[1] < own, abs(p.version[1] - own), p.abi_flags),
        )
    seen = format_list([f"{each.path} {each.fault}" for each in found], 6) or "it has no python3"
    remedy = (
        "Add a line such as `module load python` to the node's `slurm.setup`"
        if node.slurm
        else "Put one on the PATH that `ssh HOST COMMAND` gets"
    )
    raise QuireError(
        f"Quire needs CPython {_supported()} on {node.id}, but {seen}. {remedy}. "
        "A Python that is unpacked in your home folder will do."
    )


def _supported() -> SpecifierSet:
    return SpecifierSet(metadata("quire")["Requires-Python"])
