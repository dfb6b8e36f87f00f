"""The user's consent in a project: trust in its `.quire` folder, and standing approvals.

Only a trusted folder may loosen policy and run commands.
"""

import hashlib
import os
from pathlib import Path

from quire.core.errors import UsageError
from quire.core.text import MB, size_label
from quire.settings.consent import load_consent
from quire.settings.paths import INERT_PARTS, PROJECT_FOLDER, Paths

MAX_ENTRIES = 5_000
MAX_BYTES = 64 * MB


def is_trusted(paths: Paths, project: Path) -> bool:
    """Tell whether every file is as it was at `quire trust`, with none added or removed."""
    trusted = load_consent(paths, project).trusted
    try:
        return bool(trusted) and trusted == manifest(project)
    except (UsageError, OSError):
        return False


def manifest(project: Path) -> dict[str, str]:
    """Return the SHA-256 of each file that trust covers. Links are followed."""
    top = project / PROJECT_FOLDER
    digests: dict[str, str] = {}
    entries = size = 0
    for folder, inner, names in os.walk(top, followlinks=True):
        if Path(folder) == top:
            inner[:] = set(inner) - INERT_PARTS
            names[:] = set(names) - INERT_PARTS
        files = [path for name in names if (path := Path(folder, name)).is_file()]
        entries += len(inner) + len(names)
        size += sum(path.stat().st_size for path in files)
        if entries > MAX_ENTRIES or size > MAX_BYTES:
            raise UsageError(
                f"{top} holds over {MAX_ENTRIES:,} entries or {size_label(MAX_BYTES)}, which is "
                "too much to trust. Move what is not configuration out of it."
            )
        for path in files:
            digests[str(path.relative_to(top))] = hashlib.sha256(path.read_bytes()).hexdigest()
    return dict(sorted(digests.items()))
