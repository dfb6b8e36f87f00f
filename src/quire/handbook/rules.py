"""Rules that hold for some paths, and the user's profile."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from quire.core.errors import UsageError
from quire.core.records import Record
from quire.core.schema import (
    SchemaError,
    coerce,
    convert_strictly,
    convert_user_input,
    fit_to_schema,
    schema_of,
)
from quire.core.text import one_line
from quire.handbook.files import HandbookPage, read_page
from quire.settings.schema import Positive, Section
from quire.storage.documents import FRONT_MATTER, parse_mapping, read_mapping

MAX_RULES = 500
MAX_PROFILE = 700

_PREFERENCES = {
    "concise": "Keep answers short.",
    "balanced": "Give answers of moderate length.",
    "thorough": "Explain thoroughly.",
    "tests-first": "Write or run a test before you change code.",
    "manual": "The user checks changes by hand, so say how.",
    "trust": "Check only what a change could break.",
    "conventional": "Write Conventional Commits messages.",
    "descriptive": "Write descriptive commit messages.",
    "terse": "Write terse commit messages.",
}


class _RuleScope(Section, frozen=True):
    paths: tuple[str, ...] = ()
    excludes: tuple[str, ...] = ()
    enabled: bool = True
    description: str = ""


class _Profile(Section, frozen=True):
    version: Positive = 1
    response_posture: Literal["concise", "balanced", "thorough"] | None = None
    validation_preference: Literal["tests-first", "manual", "trust"] | None = None
    commit_message_style: Literal["conventional", "descriptive", "terse"] | None = None
    local_only_paths: Annotated[tuple[str, ...], Meta(max_length=8)] = ()


class HandbookRule(Record, frozen=True):
    """Guidance for the files that match some globs, or for all if it has no `paths`."""

    page: HandbookPage
    paths: tuple[str, ...]
    excludes: tuple[str, ...]

    def covers(self, path: str) -> bool:
        from wcmatch import glob

        flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB
        return glob.globmatch(path, self.paths, flags=flags, exclude=self.excludes)


def read_rules(folder: Path, warn: Callable[[str], object]) -> Iterator[HandbookRule]:
    for path in sorted(folder.rglob("*.[mM][dD]"))[:MAX_RULES]:
        try:
            if (page := read_page(path)) and (rule := _parse_rule(page)):
                yield rule
        except (UsageError, SchemaError) as error:
            warn(f"Skipped a rule. {_describe_error(path, error)}")


def _parse_rule(page: HandbookPage) -> HandbookRule | None:
    parts = re.fullmatch(FRONT_MATTER, page.text)
    values = parse_mapping(f"\n{parts[1]}".encode(), page.path, newest=1) if parts else {}
    for key in (key for key in values if key.lower() in ("paths", "excludes")):
        values[key] = coerce(values[key], "array")
    scope = convert_user_input(values, _RuleScope)
    text = parts[2].strip() if parts else page.text
    if not (scope.enabled and text):
        return None
    paths = _split_globs(scope.paths)
    excludes = _split_globs(scope.excludes)
    excludes += (each[1:] for each in paths if each[0] == "!")
    wanted = [each for each in paths if each[0] != "!"] or (["**"] if excludes else [])
    body = HandbookPage(page.path, text)
    return HandbookRule(body, _expand_globs(wanted), _expand_globs(excludes))


def _split_globs(given: tuple[str, ...]) -> list[str]:
    """Split lists of globs at the commas outside braces."""
    parts = (part for each in given for part in re.findall(r"(?:\{[^{}]*\}|[^,])+", each))
    return list(filter(None, map(str.strip, parts)))


def _expand_globs(given: list[str]) -> tuple[str, ...]:
    """Expand globs as `.gitignore` does: a folder covers all in it, a bare name any depth."""
    bare = (each.rstrip("/") for each in given)
    plain = (re.sub(r"\A\.?/", "", each) if "/" in each else f"**/{each}" for each in bare)
    globs = tuple(form for each in plain for form in (each, f"{each}/**"))
    if sum(each.count(",") for each in globs) > 200 or any(each.count("{") > 2 for each in globs):
        raise SchemaError("it has too many alternatives in braces. Simplify its paths.")
    return globs


def profile_text(files: list[Path], warn: Callable[[str], object]) -> str:
    """Describe the user's preferences for the prompt. A later file's keys win."""
    merged: dict[str, object] = {}
    for path in files:
        try:
            values = fit_to_schema(read_mapping(path, newest=1), schema_of(_Profile), convert=False)
            convert_strictly(values, _Profile)
            merged |= values
        except (UsageError, SchemaError) as error:
            warn(f"Skipped a profile. {_describe_error(path, error)}")
    profile: _Profile = convert_strictly(merged, _Profile)
    chosen = profile.response_posture, profile.validation_preference, profile.commit_message_style
    sentences = [_PREFERENCES[each] for each in chosen if each]
    if profile.local_only_paths:
        sentences.append(f"Never commit or send off: {', '.join(profile.local_only_paths)}.")
    text = f"The user's preferences: {' '.join(sentences)}"
    return one_line(text, MAX_PROFILE) if sentences else ""


def _describe_error(path: Path, error: Exception) -> str:
    return f"{path}: {error}" if isinstance(error, SchemaError) else str(error)
