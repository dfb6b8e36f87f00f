"""Finding the API key of a target."""

import os
from collections.abc import Iterable
from contextlib import suppress

from quire.core.errors import QuireError, UsageError
from quire.core.records import Record
from quire.models.runtimes import RUNTIMES
from quire.settings.credentials import load_keys
from quire.settings.paths import Paths
from quire.settings.schema import Target

MIN_KEY_LENGTH = 8  # what is shorter stands in for a key, and may be an ordinary word


class ApiKey(Record, frozen=True):
    """An API key. `source` says where it was found, in words that are safe to show."""

    value: str
    source: str

    def __repr__(self) -> str:
        return f"Key(from {self.source})"


def find_key(target: Target, paths: Paths, given: str | None = None) -> ApiKey | None:
    """Return a target's key: from its own variable, the stored keys or the runtime's variables.

    A key that is kept for a runtime goes only to that runtime's own address.
    """
    if given is not None:
        return ApiKey(given.strip(), "--api-key")
    runtime = RUNTIMES[target.runtime]
    is_default_url = _is_at_default_cloud_url(target)
    stored = load_keys(paths)
    variable = target.auth.api_key_env_var
    is_own_name = _has_own_key_name(target)
    names = [
        target.auth.api_key_ref,
        *([target.id] if is_own_name else []),
        *([runtime.id] if is_default_url else []),
    ]
    candidates = [
        *([(os.environ.get(variable), f"${variable}")] if variable else ()),
        *((stored.get(name), f"stored as `{name}`") for name in names if name),
        *((os.environ.get(name), f"${name}") for name in runtime.key_variables if is_default_url),
    ]
    return next((ApiKey(v.strip(), source) for v, source in candidates if v and v.strip()), None)


def explain_missing_key(target: Target) -> str:
    """Say that a target has no key, and name a variable that is set but withheld from it."""
    runtime = RUNTIMES[target.runtime]
    if withheld := next(filter(os.environ.get, runtime.key_variables), None):
        return (
            f"no key. ${withheld} goes only to {runtime.id}'s own address. To send it here, run "
            f"`quire configure --id {target.id} --api-key-env {withheld}`."
        )
    return "no key"


def is_cloud_runtime(name: str) -> bool:
    """Return whether a name is a cloud runtime's.

    A key stored under such a name belongs to the runtime, whatever target has the name.
    """
    return name in RUNTIMES and RUNTIMES[name].is_cloud


def key_storage_name(target: Target) -> str:
    """Return the name to store a target's key under."""
    if not (target.auth.api_key_ref or _has_own_key_name(target)):
        raise UsageError(
            f"A key stored as `{target.id}` goes to that provider, and this target is elsewhere. "
            "Name its key's variable with `quire configure --api-key-env`, or give the target "
            "another id with --id or `quire targets rename`."
        )
    return target.auth.api_key_ref or target.id


def _is_at_default_cloud_url(target: Target) -> bool:
    runtime = RUNTIMES.get(target.runtime)
    if runtime is None or not runtime.is_cloud:
        return False
    address = (target.url or "").rstrip("/").removesuffix("/v1")
    return address in ("", (runtime.url or "").removesuffix("/v1"))


def _has_own_key_name(target: Target) -> bool:
    """Return whether a key stored under the target's id is meant for this target."""
    is_that_cloud = _is_at_default_cloud_url(target) and target.id == target.runtime.lower()
    return is_that_cloud or not is_cloud_runtime(target.id)


def require_key(target: Target, paths: Paths, given: str | None = None) -> str | None:
    """Return the key to send, or raise `UsageError` if one is needed and missing."""
    runtime = RUNTIMES[target.runtime]
    found = find_key(target, paths, given)
    variable = target.auth.api_key_env_var
    if found is None and variable:
        raise UsageError(f"Target `{target.id}` takes its key from {variable}. Set it.")
    if found is None and (
        target.auth.api_key_ref or (runtime.url and runtime.is_cloud and not target.url)
    ):
        setting = f"Set {runtime.key_variables[0]}, or run" if runtime.key_variables else "Run"
        raise UsageError(
            f"Target `{target.id}` has no key. {setting} `quire auth login {target.id}`."
        )
    return found.value if found else None


def known_keys(targets: Iterable[Target], paths: Paths, given: str | None = None) -> set[str]:
    """Return each key that a target could be using."""
    variables = [target.auth.api_key_env_var or "" for target in targets]
    variables += (name for runtime in RUNTIMES.values() for name in runtime.key_variables)
    stored: Iterable[str] = ()
    with suppress(QuireError):  # then no target is using them
        stored = load_keys(paths).values()
    keys = (given, *stored, *map(os.environ.get, variables))
    return {key.strip() for key in keys if key and len(key.strip()) >= MIN_KEY_LENGTH}
