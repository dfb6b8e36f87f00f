"""Reading YAML that people wrote, within stated limits."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from quire.core.errors import UsageError, describe_error
from quire.core.text import MB, format_size
from quire.storage.value_cache import cached_value

MAX_BYTES = 1 * MB
MAX_VALUES = 50_000
MAX_DEPTH = 32

FRONT_MATTER = r"(?sm)\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)"


def read_mapping(path: Path, *, newest: int | None, cache: Path | None = None) -> dict[str, Any]:
    """Read a YAML mapping, refusing one whose `version` is above `newest`.

    Its parsed form is kept in any `cache` folder, which must be as private as the file.
    """
    try:
        with path.open("rb") as file:
            return parse_mapping(file.read(MAX_BYTES + 1), path, newest=newest, cache=cache)
    except OSError as error:
        raise UsageError(f"Cannot read {describe_error(error)}.") from None


def read_start(path: Path, characters: int) -> str:
    """Read the start of a file that must be UTF-8, or raise `UsageError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except OSError as error:
        raise UsageError(f"Cannot read {describe_error(error)}.") from None
    except UnicodeError:
        raise UsageError(f"Cannot read {path}: it is not UTF-8.") from None


def read_front_matter(
    path: Path, body: str, *, newest: int, most: int = MAX_BYTES
) -> tuple[dict[str, Any], str]:
    """Return a Markdown file's front matter and its text. `body` names the text in errors."""
    text = read_start(path, most + 1)
    parts = re.fullmatch(FRONT_MATTER, text)
    if not (parts and parts[2].strip()) or len(text) > most:
        raise UsageError(
            f"{path} needs keys between two `---` lines, then {body}, in {format_size(most)}."
        )
    return parse_mapping(f"\n{parts[1]}".encode(), path, newest=newest), parts[2].strip()


def parse_document(source: bytes, path: Path) -> Any:
    """Return YAML 1.2 as plain data. A key with no value counts as absent."""
    from ruamel.yaml.error import YAMLError

    from quire.storage.bounded_yaml import TooLargeError, load

    try:
        if len(source) > MAX_BYTES:
            raise TooLargeError
        return load(source, values=MAX_VALUES, characters=MAX_BYTES, depth=MAX_DEPTH)
    except TooLargeError:
        raise UsageError(
            f"{path} is too large. The limits are {format_size(MAX_BYTES)}, {MAX_DEPTH} levels "
            f"of nesting and {MAX_VALUES:,} values once aliases are expanded."
        ) from None
    except (YAMLError, ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:
        raise UsageError(
            f"{path} is not valid YAML: {_describe_yaml_error(error, source)}"
        ) from None


def parse_mapping(
    source: bytes, path: Path, *, newest: int | None, cache: Path | None = None
) -> dict[str, Any]:
    """Return a mapping, unless its `version` is above the `newest`."""
    parse = partial(parse_document, source, path)
    document = cached_value(cache, str(path), source, parse) if cache else parse()
    if not isinstance(document, dict | None):
        remedy = f" Its {pasted}" if (pasted := _describe_pasted_space(source)) else ""
        raise UsageError(
            f"{path} must hold `key: value` lines, with a space after each colon.{remedy}"
        )
    if document and newest:
        check_version(document, path, newest)
    return document or {}


def check_version(document: dict[str, Any], path: Path, newest: int) -> None:
    """Raise `UsageError` if the document's `version` is above `newest`."""
    version = next((value for key, value in document.items() if key.lower() == "version"), None)
    if isinstance(version, int) and version > newest:
        raise UsageError(
            f"{path} has version {version}, and this Quire reads version {newest}. Upgrade Quire."
        )


def _describe_pasted_space(source: bytes) -> str:
    if pasted := re.search(rb"(?m)^[ \w-]*:?\xc2\xa0", source):  # as from a web page
        line = source.count(b"\n", 0, pasted.start()) + 1
        return f"line {line} has a no-break space. Type a plain space there."
    return ""


def _describe_yaml_error(error: Exception, source: bytes) -> str:
    if pasted := _describe_pasted_space(source):
        return pasted
    mark = getattr(error, "problem_mark", None)
    problem = getattr(error, "problem", None)
    if mark is None:
        fault = str(error).partition("\n")[0] or "a tag does not fit its value"
        return f"{fault}. Correct it, and save the file as UTF-8."
    remedy = "Indent with spaces, not tabs." if "'\\t'" in str(problem) else "Correct that line."
    return f"line {mark.line + 1}: {problem}. {remedy}"
