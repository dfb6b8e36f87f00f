"""`commands.yaml`: the only programs that a contract's code steps can run."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from msgspec import Meta

from quire.core.errors import UsageError
from quire.core.schema import (
    SchemaError,
    convert_strictly,
    convert_user_input,
    fit_to_schema,
    schema_of,
)
from quire.settings.schema import Positive, Section
from quire.storage.documents import read_mapping
from quire.workflows.contract import FOLDER

FORMAT_VERSION = 1
FILE = f"{FOLDER}/commands.yaml"
MESSAGE = "{{commitMessage}}"
BUILT_IN = ("test", "commit")
"""The commands that need no entry in the file."""


class RegisteredCommand(Section, frozen=True):
    """An entry of `commands.yaml`. `env` names the variables that are passed on."""

    argv: Annotated[tuple[str, ...], Meta(min_length=1)]
    cwd: str = "."
    timeout_ms: Annotated[int, Meta(ge=1_000, le=86_400_000)] = 600_000
    env: tuple[str, ...] = ()
    node: str | None = None
    description: str = ""


class _CommandsFile(Section, frozen=True):
    commands: Annotated[dict[str, Any], Meta(min_length=1)]
    version: Positive = FORMAT_VERSION


def read_registry(root: Path) -> dict[str, RegisteredCommand]:
    """Return a project's commands by their lower-case names, or raise `UsageError`."""
    if not (path := root / FILE).exists():
        if (other := path.with_suffix(".yml")).exists():
            raise UsageError(f"{other} is not read. Rename it to {path.name}.")
        return {}
    values = read_mapping(path, newest=FORMAT_VERSION)
    commands = {}
    where = ""
    try:
        file = convert_user_input(values, _CommandsFile)
        for given, entry in file.commands.items():
            name = given.lower()
            where = f"command `{given}`: "
            if name in commands or not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
                raise SchemaError("give it an id of its own, of letters, digits, dots and dashes.")
            commands[name] = _command(entry)
    except SchemaError as error:
        raise UsageError(f"{path}: {where}{error}") from None
    return commands


def _command(entry: object) -> RegisteredCommand:
    values = fit_to_schema(entry, schema_of(RegisteredCommand), convert=False)
    if isinstance(values, dict) and "argv" in values:
        values["argv"] = _words(values["argv"])
    command: RegisteredCommand = convert_strictly(values, RegisteredCommand)
    folder = PurePosixPath(command.cwd)
    if folder.is_absolute() or ".." in folder.parts:
        raise SchemaError("`cwd` must be a folder within the project, relative to it.")
    if any(word != MESSAGE and re.search(r"\{\{\s*\w+\s*\}\}", word) for word in command.argv):
        raise SchemaError(f"`argv` can have no placeholder but {MESSAGE}, as a word of its own.")
    if not all(map(str.isidentifier, command.env)):
        raise SchemaError("`env` lists the names of variables to pass on, without values.")
    return command


def _words(argv: object) -> list[str]:
    """Return `argv` as text. Whole numbers pass, but YAML would distort `1.10` or `True`."""
    if not (isinstance(argv, list) and all(type(word) in (str, int) for word in argv)):
        raise SchemaError(
            '`argv` must be a list of words, as in [make, test]. Quote any such as "true", '
            f'"1.5" or "{MESSAGE}".'
        )
    return [str(word) for word in argv]
