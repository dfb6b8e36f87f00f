"""The smallest real model, as a GGUF file."""

import os
from pathlib import Path

import pytest

from quire import QuireError, events

TINY = {"target": "embedded", "model": "smollm2-135m"}


async def tiny_weights(rig, request):
    """Download and convert the model once, and link it into this test's cache."""
    kept = Path(request.config.cache.mkdir("models"))
    os.environ["QUIRE_CACHE_DIR"] = str(kept)
    if not (path := kept / "models/smollm2-135m.gguf").exists():
        try:
            async with rig.open(**TINY):
                assert {event.label.split()[0] for event in rig.seen(events.Progress)} == {
                    *("Downloading", "Converting")
                }
        except QuireError as error:
            if "Cannot download" not in str(error):
                raise
            pytest.skip(str(error))
    del os.environ["QUIRE_CACHE_DIR"]
    (rig.home / "cache/models").mkdir(parents=True)
    (rig.home / "cache/models" / path.name).symlink_to(path)
    rig.events.clear()
    return path
