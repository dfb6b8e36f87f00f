"""The file `credentials.yaml`: API keys by target or runtime, readable only by their owner."""

import io
import re
from collections.abc import Callable

from quire.core.errors import UsageError
from quire.settings.paths import Paths
from quire.storage.documents import read_mapping
from quire.storage.saving import file_lock, save_atomically

VERSION = 1


def load_keys(paths: Paths) -> dict[str, str]:
    path = paths.credentials
    if not path.exists():
        return {}
    remedy = f"{path} cannot be read. Mend it, or remove it with `quire reset --auth`."
    try:
        document = read_mapping(path, newest=VERSION)
    except UsageError as error:  # whose message may quote a key
        if "Upgrade Quire" in str(error):
            raise
        line = re.search(r"not valid YAML: (line \d+)", str(error))
        raise UsageError(
            remedy.replace(" read.", f" read at {line[1]}.") if line else remedy
        ) from None
    keys = document.get("keys", {})
    if not isinstance(keys, dict) or document.keys() - {"version", "keys"}:
        raise UsageError(remedy)
    return {name: str(key) for name, key in keys.items()}


def update_keys(paths: Paths, change: Callable[[dict[str, str]], object]) -> None:
    """Let `change` edit the stored keys in place, under their lock, and save them."""
    from ruamel.yaml import YAML

    with file_lock(paths.credentials):
        change(keys := load_keys(paths))
        written = io.BytesIO()
        YAML().dump({"version": VERSION, "keys": keys}, written)
        save_atomically(paths.credentials, written.getvalue())
