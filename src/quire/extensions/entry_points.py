"""Tools that installed Python packages add, through the entry point group `quire.tools`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from quire.core.tool import Tool

GROUP = "quire.tools"
_HEADING = f"[{GROUP}]".encode()


def load_packaged_tools(warn: Callable[[str], object]) -> Iterator[Tool]:
    """Yield the tools of installed packages. An entry point names a tool, or a list of them."""
    if not _is_any_declared():
        return
    from importlib.metadata import entry_points

    for point in entry_points(group=GROUP):
        try:
            loaded = point.load()
            tools = [loaded] if isinstance(loaded, Tool) else list(loaded)
            yield from [tool for tool in tools if tool.spec]
        except Exception as error:  # it is someone else's code
            warn(f"Skipped the tools of `{point.value}`: {type(error).__name__}: {error}")


def _is_any_declared() -> bool:
    """Tell whether any package has tools, in a tenth of the time of `importlib.metadata`."""
    for folder in filter(None, sys.path):
        with suppress(OSError):
            for name in (n for n in os.listdir(folder) if n.endswith("-info")):  # noqa: PTH208
                listing = f"{folder}/{name}/entry_points.txt"
                if os.access(listing, os.R_OK) and _HEADING in Path(listing).read_bytes():
                    return True
    return False
