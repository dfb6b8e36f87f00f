"""The build id, which tells apart two copies of Quire that have the same version number."""

import hashlib
import os
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
BUILD_VARIABLE = "QUIRE_EXPECTED_BUILD"
"""Has the orchestrator's build, for a worker that may be of another."""


def package_files() -> dict[str, Path]:
    """Return the files of this package by their names within it, without the manual."""
    found = {}
    for folder, below, names in os.walk(PACKAGE):
        skipped = ("__pycache__", "docs") if folder == str(PACKAGE) else ("__pycache__",)
        below[:] = (name for name in below if name not in skipped and not name.endswith("_cache"))
        for name in names:
            if not name.endswith(("~", ".swp", ".DS_Store")):
                path = f"{folder}/{name}"
                found[path.removeprefix(f"{PACKAGE}/")] = Path(path)
    return dict(sorted(found.items()))


@cache
def build_id() -> str:
    """Return a hash of this package's files, which is the same however they were installed.

    Transports are left out, since a worker uses none, and a user may add one on this side alone.
    """
    digest = hashlib.sha256()
    for name, path in package_files().items():
        if not name.startswith("dispatch/transports/"):
            digest.update(os.fsencode(name) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]
