"""Settings in layers: built in, the user's, the project's, its local file, the environment."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, get_args

from msgspec import Struct, field, to_builtins

from quire.core.effects import Autonomy
from quire.core.errors import UsageError
from quire.core.schema import SchemaError, convert_strictly, fit_to_schema, schema_of
from quire.core.work import LOCAL
from quire.settings import inert, site
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.schema import VERSION, Guardrails, Node, Settings
from quire.settings.site import local_site
from quire.settings.trust import describe_lapse, is_trusted, was_trusted
from quire.storage.documents import MAX_BYTES, read_mapping, read_start

Values = dict[str, Any]

_HARMLESS_PREFIXES = (
    "version.", "context.", "defaults.", "retry.", "theme.", "terminal.",
    "compaction.auto.", "compaction.threshold.", "orchestrator.thinkingLevel.",
)  # fmt: skip
_LOOSER_IF_LOWER = (
    "guardrails.hookBudgetMs",
    "guardrails.shutdownHookMs",
    "guardrails.maxDispatchRuns",
)
"""Limits by which a project could get past the user's hooks, or hide runs."""
_CHOICES_OF_PLACE = frozenset({"target", "targets", "backend"})
"""Keys without which a project's code could go to another server, or run less confined."""
_STRICTEST: Values = {
    "autonomy": "read-only",
    "rigor": "high",
    "sandbox": {"network": False},
    "web": {"enabled": False},
    "budget": {"sessionCeilingUsd": 0.01},
    "guardrails": {"turnToolCallBudget": 1},
}
"""What stands in for each section by which a project can tighten, if its value is unreadable."""
_SWITCHES: dict[str, Values] = {
    "QUIRE_NO_NETWORK_TOOLS": {"web": {"enabled": False}},
    "QUIRE_TRUST_PROJECT_SKILLS": {"skills": {"trustProjectCompatRoots": True}},
}


class LapsedTrustError(UsageError):
    """A refusal to work, since a project's choice of model or sandbox has lost its trust."""


class Configuration(Struct):
    """The effective settings, where each given value came from, and what was passed over."""

    settings: Settings = field(default_factory=Settings)
    given: Values = {}
    origins: dict[str, str] = {}
    warnings: list[str] = []
    lapse: str | None = None
    """Why work must not start, if a project's choice of model or sandbox has lost its trust."""

    def require_no_lapse(self) -> None:
        if self.lapse:
            raise LapsedTrustError(self.lapse)

    def add(self, values: Values, origin: str) -> None:
        """Apply checked values as the top layer. Mappings merge; lists and scalars replace."""
        self.given = deep_merge(self.given, values)
        self.origins |= {key: origin for key, _ in flatten(values)}
        wanted = convert_strictly(inert.without_inert_sections(self.given), Settings)
        self.settings = local_site().bind(wanted)

    def override(self, values: Values, origin: str) -> None:
        """Apply values by their dotted keys as the top layer, or raise `UsageError`."""
        for key, value in values.items():
            try:
                self.add(_validate(_nested(key, value)), origin)
            except SchemaError as error:
                raise UsageError(str(error)) from None


def load_configuration(paths: Paths, project: Path) -> Configuration:
    """Read every layer. A fault in the user's own file or a trusted one raises; others warn."""
    configuration = Configuration(local_site().bind(Settings()))
    if paths.settings.exists():
        configuration.add(
            read_settings(paths.settings, cache=paths.start_cache), str(paths.settings)
        )
    for path in project_settings_files(project):
        _add_project_layer(configuration, path, paths, project)
    _add_guardrail_variables(configuration)
    if rigor := os.environ.get("QUIRE_RIGOR", "").strip().lower():
        if rigor not in ("normal", "high"):
            raise UsageError(f"QUIRE_RIGOR is `{rigor}`. Set it to normal or high.")
        configuration.add({"rigor": rigor}, "QUIRE_RIGOR")
    for variable in filter(_is_on, _SWITCHES):
        configuration.add(_SWITCHES[variable], variable)
    configuration.warnings += _overruled(configuration)
    return configuration


def project_settings_files(project: Path) -> list[Path]:
    """Return the settings files that a project has, the lower layer first."""
    names = "settings.yaml", "settings.local.yaml"
    return [path for name in names if (path := project / PROJECT_FOLDER / name).is_file()]


def _add_guardrail_variables(configuration: Configuration) -> None:
    for key in Guardrails.__struct_encode_fields__:
        variable = "QUIRE_" + re.sub("(?=[A-Z])", "_", key).upper()
        text = os.environ.get(variable, "").strip()
        if text and not inert.is_inert(f"guardrails.{key}"):
            if not re.fullmatch(r"0*[1-9][0-9]{0,17}", text):
                raise UsageError(f"{variable} is `{text}`. Set it to a whole number above 0.")
            try:
                configuration.add({"guardrails": {key: int(text)}}, variable)
            except SchemaError as error:
                raise UsageError(f"{variable} is `{text}`. {error}") from None


def _overruled(configuration: Configuration) -> Iterator[str]:
    """Warn of the given settings that the site's rules have replaced."""
    if local_site().rules:
        given = convert_strictly(inert.without_inert_sections(configuration.given), Settings)
        held = dict(flatten(to_builtins(configuration.settings)))
        for key, value in flatten(to_builtins(given)):
            if key in configuration.origins and held.get(key) != value:
                yield f"`{key}` has no effect, because of the site's rules in {site.FOLDER}."


def _is_on(variable: str) -> bool:
    text = os.environ.get(variable, "").strip()
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("", "0", "false", "no", "off"):
        return False
    raise UsageError(f"{variable} is `{text}`. Set it to 1 or 0.")


def flatten(values: Values, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not a filled mapping, with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _add_project_layer(
    configuration: Configuration, path: Path, paths: Paths, project: Path
) -> None:
    trusted = is_trusted(paths, project)
    was_heeded = not trusted and was_trusted(paths, project, path)
    if was_heeded and not _CHOICES_OF_PLACE.isdisjoint(map(str.lower, _keys_in(path))):
        configuration.lapse = describe_lapse(path, "chooses a model's server or the sandbox")
    try:
        values = read_settings(path, cache=paths.start_cache)
    except UsageError as error:
        if trusted:
            raise UsageError(f"{error} Then run `quire trust` again.") from None
        _add_faulty_layer(configuration, path, str(error))
        return
    refused = []
    for key, value in () if trusted else list(flatten(values)):
        if not _is_allowed_untrusted(key, value, configuration.settings):
            refused.append(f"`{key}`")
            values = _drop_key(values, key)
    if refused:
        configuration.warnings.append(
            f"{path}: {', '.join(refused)} had no effect, because the project is not trusted as "
            "it stands. Read its files, then run `quire trust`."
        )
    configuration.add(values, str(path))


def _add_faulty_layer(configuration: Configuration, path: Path, fault: str) -> None:
    """Apply what is stricter in a faulty file, and the strictest value for a limit in doubt."""
    valid: list[Values] = []
    faulty: list[str] = []
    with suppress(UsageError):
        for key, value in flatten(read_mapping(path, newest=None)):
            try:
                valid.append(_validate(_nested(key, value)))
            except SchemaError:
                faulty += key.split(".")
    sound = {section for values in valid for section in values} - _keys_like(faulty)
    doubtful = _keys_like(_keys_in(path)) - sound
    strictest = {section: value for section, value in _STRICTEST.items() if section in doubtful}
    for values in (*valid, *(_nested(*each) for each in flatten(strictest))):
        if all(_tightens(key, value, configuration.settings) for key, value in flatten(values)):
            configuration.add(values, str(path))
    held = ", ".join(f"`{key}: {str(value).lower()}`" for key, value in flatten(strictest))
    until = f" Until you mend it, what cannot be read counts as {held}." if held else ""
    configuration.warnings.append(
        f"{fault} The file was ignored, except where it is stricter.{until}"
    )


def _keys_in(path: Path) -> list[str]:
    """Return what looks like a key in a file that may not parse. An unreadable one may have any."""
    try:
        text = re.sub("#.*", "", read_start(path, MAX_BYTES))
    except UsageError:
        return list(_STRICTEST)
    return re.findall(r"(?m)(?:^|[{,])[^\w\n{,]*+(\w+)", text)


def _keys_like(names: Iterable[str]) -> set[str]:
    """Return the keys, in lower case, that these names are or are misspellings of."""
    from difflib import get_close_matches

    # An inner key, such as `auto`, is no misspelling of a section.
    keys = (key.lower() for key, _ in flatten(to_builtins(Settings())))
    known = {*(name for key in keys for name in key.split(".")), *map(str.lower, inert.SECTIONS)}
    return {near for name in set(names) for near in get_close_matches(name.lower(), known, n=1)}


def _is_allowed_untrusted(key: str, value: Any, settings: Settings) -> bool:
    """Tell whether an untrusted project may set a key: it may only tune and tighten."""
    is_idle = value in ({}, dict(flatten(to_builtins(settings))).get(key))
    return is_idle or f"{key}.".startswith(_HARMLESS_PREFIXES) or _tightens(key, value, settings)


def _tightens(key: str, value: Any, settings: Settings) -> bool:
    if key == "autonomy":
        levels = get_args(Autonomy)
        return levels.index(value) <= levels.index(settings.autonomy)
    current = dict(flatten(to_builtins(settings))).get(key)
    if key.startswith("guardrails.") and key not in _LOOSER_IF_LOWER:
        return bool(value <= current)
    if key == "budget.sessionCeilingUsd":
        return bool(0 < value <= (current or value))
    return (key, value) in (("rigor", "high"), ("sandbox.network", False), ("web.enabled", False))


def _nested(key: str, value: Any) -> Values:
    """Return the mapping in which a dotted key has a value."""
    nested: Values = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
    return nested


def _drop_key(values: Values, key: str) -> Values:
    return {
        name: _drop_key(value, key[len(name) + 1 :]) if key.startswith(f"{name}.") else value
        for name, value in values.items()
        if name != key
    }


def read_settings(path: Path, shown_as: Path | None = None, cache: Path | None = None) -> Values:
    """Return a file's checked values. Errors name `shown_as` in place of the path, if given."""
    values = read_mapping(path, newest=VERSION, cache=cache)
    if isinstance(values.get("sandbox"), list):
        values["sandbox"] = {"writable": values["sandbox"]}
    try:
        return _validate(values)
    except SchemaError as error:
        raise UsageError(f"{shown_as or path}: {error}") from None


def _validate(values: Values) -> Values:
    """Validate values and return them with their keys in the schema's letter case."""
    try:
        settings = convert_strictly(inert.without_inert_sections(values), Settings)
        for key in values.keys() & inert.SECTIONS.keys():
            fit_to_schema(values[key], inert.SECTIONS[key], convert=False, path=key)
    except SchemaError:
        # Building the schema takes milliseconds, which a clean file need not pay at each start.
        schema = schema_of(Settings)
        schema["properties"] |= inert.SECTIONS
        values = fit_to_schema(values, schema, convert=False)
        settings = convert_strictly(inert.without_inert_sections(values), Settings)
    ids = [target.id for target in settings.targets]
    if duplicate := next((name for name in ids if ids.count(name) > 1), None):
        raise SchemaError(f"two targets have the id `{duplicate}`. Rename one.")
    _check_nodes(settings.fleet.nodes)
    return values


def _check_nodes(nodes: list[Node]) -> None:
    ids = [LOCAL]
    for at, node in enumerate(nodes):
        if not re.fullmatch(r"\w[\w.-]*", node.id) or node.id.lower() in ids:
            raise SchemaError(
                f"`fleet.nodes[{at}].id` cannot be `{node.id}`. Choose a word that no other node "
                f"has, and not `{LOCAL}`."
            )
        ids.append(node.id.lower())


def deep_merge(base: Values, override: Values) -> Values:
    """Merge two mappings deeply. Where they disagree, the override wins."""
    result = dict(base)
    for key, value in override.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = deep_merge(base[key], value) if both_mappings else value
    return result
