"""A wheel of the Quire that is running, however it was installed."""

from importlib.metadata import distribution, distributions
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from quire.core.version import VERSION
from quire.dispatch.build import PACKAGE, package_files

_TAGS = "Wheel-Version: 1.0\nGenerator: quire\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: Path) -> Path:
    """Write the wheel, and a `constraints.txt` with the versions that are installed here."""
    info = f"quire-{VERSION}.dist-info"
    files = package_files() | {f"docs/{page.name}": page for page in PACKAGE.glob("docs/*.md")}
    wheel = folder / f"quire-{VERSION}-py3-none-any.whl"
    with ZipFile(wheel, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, path in files.items():
            archive.write(path, f"quire/{name}")
        archive.writestr(f"{info}/METADATA", distribution("quire").read_text("METADATA") or "")
        archive.writestr(f"{info}/WHEEL", _TAGS)
        names = [*archive.namelist(), f"{info}/RECORD"]
        archive.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in names))
    # Of two copies of a package, the first on the path is the one in use.
    versions = {each.name: each.version for each in reversed(list(distributions()))}
    pins = [f"{name}=={version}\n" for name, version in versions.items() if name != "quire"]
    (folder / "constraints.txt").write_text("".join(pins))
    return wheel
