"""Importing many modules at once."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading() -> Iterator[None]:
    """Spare the collector. What modules define is never garbage, and need not be searched."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
