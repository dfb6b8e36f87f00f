"""The archive of an install: a virtual environment that is made without `venv` or `pip`.

Packages that are pure Python share one zip file, since parallel file systems count files and are
slow to open many.
"""

import io
import tarfile
from collections.abc import Iterable
from importlib.metadata import Distribution, distribution
from pathlib import Path, PurePosixPath
from shlex import quote
from zipfile import ZipFile

from quire.admin.node_install.compiling import COMPILED, SOURCES
from quire.admin.node_install.pythons import NodePython
from quire.core.records import Record
from quire.core.version import VERSION
from quire.dispatch.build import PACKAGE, package_files

_UNUSED_FOLDERS = frozenset({"..", "bin", "__pycache__", "tests"})
_UNUSED_ENDINGS = (".pyc", ".pyi", ".pth", ".pxd", ".pyx", ".c", ".h", ".a", "py.typed")
_UNUSED_RECORDS = ("RECORD", "direct_url.json")
_LAUNCHER = """\
#!/bin/sh
install={install}
refuse() {{ echo "$1. Run \\`quire fleet install ${{QUIRE_NODE:-NODE}}\\`." >&2; exit 2; }}
[ "$(uname -m)" = {machine} ] || refuse "Its Quire is for {machine}, and not $(uname -m)"
[ -x "$install/bin/python" ] || refuse "$(uname -n) lacks the Python "{python}
true 2>/dev/null >"$install/used/$(uname -n)"
{library_path}exec "$install/bin/python" -EPm quire "$@"
"""


class Payload(Record, frozen=True):
    """A compressed tar file, with the number and the size of the files in it."""

    data: bytes
    files: int
    size: int


def site_packages(python: NodePython) -> str:
    return f"lib/python{python.series}{'t' * ('t' in python.abi_flags)}/site-packages"


def make_payload(python: NodePython, install: str, packages: Iterable[Distribution]) -> Payload:
    """Pack this Quire and these packages, for the folder whose path on the node is `install`."""
    site = site_packages(python)
    own = package_files() | {f"docs/{page.name}": page for page in PACKAGE.glob("docs/*.md")}
    files: dict[str, Path | bytes] = {f"{site}/quire/{name}": path for name, path in own.items()}
    texts = {
        "pyvenv.cfg": f"home = {PurePosixPath(python.path).parent}\n"
        "include-system-site-packages = false\n",
        "bin/quire": _launcher(python, install),
        f"{site}/libs.pth": f"../../../libs\n../../../{COMPILED}\n",
        f"{site}/quire-{VERSION}.dist-info/METADATA": distribution("quire").read_text("METADATA"),
    }
    files |= {name: text.encode() for name, text in texts.items() if text}
    files |= _libraries(packages)
    size = 0
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz", compresslevel=3) as archive:
        for name, source in files.items():
            content = source if isinstance(source, bytes) else source.read_bytes()
            is_program = isinstance(source, Path) and source.stat().st_mode & 0o100
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755 if is_program or name == "bin/quire" else 0o644
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
            size += entry.size
        link = tarfile.TarInfo("bin/python")
        link.type = tarfile.SYMTYPE
        link.linkname = python.path
        archive.addfile(link)
    return Payload(data.getvalue(), len(files), size)


def _launcher(python: NodePython, install: str) -> str:
    added = f"${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{quote(python.library_path)}"
    return _LAUNCHER.format(
        install=quote(install),
        machine=quote(python.machine),
        python=quote(python.path),
        library_path=f"LD_LIBRARY_PATH={added} " if python.library_path else "",
    )


def _libraries(packages: Iterable[Distribution]) -> dict[str, Path | bytes]:
    """Return the files of `libs`. A top-level package with any other file than source is loose."""
    files = {
        PurePosixPath(file): path
        for package in packages
        for file in package.files or ()
        if _is_used(file) and (path := Path(str(file.locate()))).is_file()
    }
    loose = {file.parts[0] for file in files if file.suffix != ".py"}
    loose = {top for top in loose if not top.endswith(".dist-info")}
    found: dict[str, Path | bytes] = {
        f"libs/{file}": path for file, path in files.items() if file.parts[0] in loose
    }
    if zipped := [file for file in files if file.parts[0] not in loose]:
        with ZipFile(data := io.BytesIO(), "w") as archive:
            # A namespace package is found only by the entry of its folder.
            for folder in sorted({each for file in zipped for each in file.parents[:-1]}):
                archive.mkdir(str(folder))
            for file in zipped:
                archive.writestr(str(file), files[file].read_bytes())
        found[SOURCES] = data.getvalue()
    return found


def _is_used(file: PurePosixPath) -> bool:
    is_unused = file.name.endswith(_UNUSED_ENDINGS) or file.name in _UNUSED_RECORDS
    return not is_unused and _UNUSED_FOLDERS.isdisjoint(file.parts[:-1])
