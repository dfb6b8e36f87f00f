"""Reading `safety.yaml`: the user's own, and those of the project and the folders above it."""

import os
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.schema import SchemaError, convert_user_input
from quire.settings.paths import PROJECT_FOLDER, Paths
from quire.settings.rule_spelling import command_readings, path_readings
from quire.settings.schema import Positive, Section
from quire.settings.trust import is_trusted
from quire.storage.documents import read_mapping

NAME = "safety.yaml"
VERSION = 1
HIDDEN_VARIABLE = "QUIRE_HIDDEN_PATHS"

NonBlank = Annotated[str, Meta(pattern=r"^[^\x00]*[^\s\x00][^\x00]*$")]


class EnvironmentRules(Section, frozen=True):
    """A command's environment. With `allowlist`, it gets only the usual variables and `allow`."""

    mode: Literal["none", "allowlist"] = "none"
    allow: list[str] = []


class DeclaredCommand(Section, frozen=True):
    """A command that counts as routine, and that `verify` can run by its id."""

    id: NonBlank
    command: NonBlank
    action_class: Literal["read", "write", "execute", "system_modify"] = "execute"
    cwd: NonBlank = "."
    shell_operators: Literal["deny", "allow"] = "deny"
    env: EnvironmentRules = EnvironmentRules()
    require_confirmation: bool = False
    timeout_ms: Positive | None = None
    max_output_bytes: Positive | None = None
    rationale: str = ""
    owner: str = ""
    comment: str = ""


class SafetyFileRules(Section, frozen=True):
    """The keys of one file. `deny`, `ask`, `allow` and `allow_outside` list command prefixes."""

    version: Positive = VERSION
    disable_default_path_policy: bool = False
    damage_control: Literal["deny", "ask"] = "deny"
    zero_access_paths: list[NonBlank] = []
    read_only_paths: list[NonBlank] = []
    no_write_paths: list[NonBlank] = []
    no_delete_paths: list[NonBlank] = []
    deny: list[NonBlank] = []
    ask: list[NonBlank] = []
    allow: list[NonBlank] = []
    allow_outside: list[NonBlank] = []
    commands: list[DeclaredCommand] = []
    tasks: list[DeclaredCommand] = []

    @property
    def path_lists(self) -> dict[str, list[str]]:
        return {
            "zeroAccessPaths": self.zero_access_paths,
            "readOnlyPaths": self.read_only_paths,
            "noWritePaths": self.no_write_paths,
            "noDeletePaths": self.no_delete_paths,
        }


class SafetyFile(Record, frozen=True):
    """A loaded safety file.

    Paths in `rules` are relative to `base`. With a `fault`, only its valid paths are used.
    """

    path: Path
    base: Path
    rules: SafetyFileRules = SafetyFileRules()
    fault: str | None = None
    untrusted: bool = False
    """What would have loosened policy was left out."""
    unreadable: bool = False
    """Nobody can tell which paths it protects, so all are closed."""

    @property
    def warning(self) -> str | None:
        if self.unreadable:
            return f"{self.fault} No command runs, and no file is read or written, until then."
        if self.fault:
            return f"{self.fault} No command runs until then."
        if self.untrusted:
            return f"{self.path} can only tighten policy until you read it and run `quire trust`."
        return None


def load_safety_files(paths: Paths, project: Path) -> list[SafetyFile]:
    """Read every file that applies. All of them hold, so a nearer one cannot shadow another."""
    files = []
    if (own := paths.config / NAME).exists():
        files.append(_load(own, project, inside_only=False))
    if hidden := [
        line for line in os.environ.get(HIDDEN_VARIABLE, "").splitlines() if line.strip()
    ]:
        rules = SafetyFileRules(zero_access_paths=hidden)
        files.append(SafetyFile(Path(HIDDEN_VARIABLE), project, rules))
    for folder in (project, *project.parents):
        if (path := folder / PROJECT_FOLDER / NAME).is_file():
            file = _load(path, folder, inside_only=True)
            strict = _keep_tightening(file.rules)
            needs_trust = strict != file.rules or bool(strict.commands)
            limited = needs_trust and not is_trusted(paths, folder)
            files.append(replace(file, rules=strict, untrusted=True) if limited else file)
    return files


def _keep_tightening(rules: SafetyFileRules) -> SafetyFileRules:
    confirmed = [c for c in rules.commands if c.require_confirmation]
    return replace(
        rules,
        disable_default_path_policy=False,
        damage_control="deny",
        allow=[],
        allow_outside=[],
        commands=confirmed,
    )


def _load(path: Path, base: Path, *, inside_only: bool) -> SafetyFile:
    try:
        values = read_mapping(path, newest=VERSION)
    except UsageError as error:
        return SafetyFile(path, base, fault=str(error), unreadable=True)
    try:
        return SafetyFile(path, base, _parse_rules(values, base, inside_only))
    except SchemaError as error:
        return SafetyFile(path, base, _salvage_paths(values, base, inside_only), f"{path}: {error}")


def _salvage_paths(values: dict[str, Any], base: Path, inside_only: bool) -> SafetyFileRules:
    """Keep each valid path of a faulty file, even under a misspelt key or without its list."""
    from difflib import get_close_matches

    keys = {key.lower(): key for key in SafetyFileRules().path_lists}
    valid: dict[str, list[str]] = {key: [] for key in keys.values()}
    for key, value in values.items():
        entries = []
        for entry in map(str, value if isinstance(value, list) else [value]):
            readings = [entry]
            with suppress(SchemaError):
                readings = path_readings(entry, base, has_variables=not inside_only)
            entries += readings
        for meant in get_close_matches(key.lower(), keys, n=1):
            valid[keys[meant]] += (entry for entry in entries if _is_valid_path(entry, inside_only))
    return convert_user_input(valid, SafetyFileRules)


def _is_valid_path(entry: str, inside_only: bool) -> bool:
    return bool(entry.strip()) and "\0" not in entry and not (inside_only and _is_outside(entry))


def _is_outside(place: str) -> bool:
    return place.strip().startswith(("/", "~")) or ".." in PurePath(place.strip()).parts


def _parse_rules(values: dict[str, Any], base: Path, inside_only: bool) -> SafetyFileRules:
    rules = convert_user_input(values, SafetyFileRules)
    rules = replace(rules, commands=rules.commands + rules.tasks, tasks=[])
    rules = _as_meant(rules, base, inside_only)
    _check_rules(rules, inside_only)
    return rules


def _as_meant(rules: SafetyFileRules, base: Path, inside_only: bool) -> SafetyFileRules:
    """Respell the paths and the commands so that they match what they are plainly meant to."""

    def paths(entries: list[str]) -> list[str]:
        return [
            reading
            for entry in entries
            for reading in path_readings(entry, base, has_variables=not inside_only)
        ]

    def commands(entries: list[str], *, tightens: bool) -> list[str]:
        return [each for entry in entries for each in command_readings(entry, tightens=tightens)]

    return replace(
        rules,
        zero_access_paths=paths(rules.zero_access_paths),
        read_only_paths=paths(rules.read_only_paths),
        no_write_paths=paths(rules.no_write_paths),
        no_delete_paths=paths(rules.no_delete_paths),
        deny=commands(rules.deny, tightens=True),
        ask=commands(rules.ask, tightens=True),
        allow=commands(rules.allow, tightens=False),
        allow_outside=commands(rules.allow_outside, tightens=False),
    )


def _check_rules(rules: SafetyFileRules, inside_only: bool) -> None:
    ids = [command.id for command in rules.commands]
    if len(set(ids)) < len(ids):
        raise SchemaError(f"two commands have the id `{max(ids, key=ids.count)}`. Rename one.")
    places = {"cwd": [command.cwd for command in rules.commands]}
    for key, listed in (places | (rules.path_lists if inside_only else {})).items():
        for place in listed:
            if _is_outside(place):
                raise SchemaError(f"`{key}` has `{place}`. Give a path inside the project.")
    for command in rules.commands:
        if "\N{NO-BREAK SPACE}" in command.command:
            raise SchemaError(f"the command `{command.id}` has a no-break space. Type it again.")
        if command.shell_operators == "deny" and set(command.command.strip()) & set("|&;<>`\n"):
            raise SchemaError(
                f"the command `{command.id}` has a shell operator. Add `shellOperators: allow`."
            )
