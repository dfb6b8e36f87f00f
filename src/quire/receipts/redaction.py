"""Redaction of credentials from text that may leave the machine."""

import os
import re
from collections.abc import Collection
from typing import Any

from quire.core.text import KB
from quire.models.keys import MIN_KEY_LENGTH
from quire.workspace.environment import secret_variables

HIDDEN = "[hidden]"

_NAME = r"(?:api-?key|_key|token|secret|passw(?:or)?d|_pass|_pwd)"
_VALUE = r"""(?:"[^"\n]+"|'[^'\n]+'|[^\s"'&;|]+)"""
# In each, the one group is what stays.
_KEYS = (
    r"()\b(?:sk-|gh[opsu]_|github_pat_|glpat-|hf_|xox[abp]-|AKIA|AIza)[\w-]{16,}"
    r"|(PRIVATE KEY-----)\s[\w\s+/=]{32,}"
)
_SHAPES = re.compile(
    rf"""((?i:{_NAME})(?:=|["']: ?| = (?=["'])|: (?=\S*\d))|--{_NAME} """
    rf"|(?:[Bb]earer|: Basic) (?=\S{{8}})){_VALUE}"
    r"|(://)[^/\s@]{1,512}(?=@)"
    rf"|{_KEYS}"
)
_LITERALS = (
    rf"""{_KEYS}|(?:(?i:{_NAME})["']? ?[=:] ?["']?|[Bb]earer )(?=[\w+/-]{{0,99}}\d)[\w+/-]{{12}}"""
    r"|://[^/\s:@]{1,99}:[^/\s@$]{1,512}@"
)


class Redactor:
    """A filter that hides `keys`, secret variables' values, and text shaped like a credential."""

    def __init__(self, keys: Collection[str]) -> None:
        values = {*keys, *(os.environ[name] for name in secret_variables(keys))}
        known = (value for value in values if len(value) >= MIN_KEY_LENGTH)
        self._known = sorted(known, key=len, reverse=True)

    def __call__(self, text: str, most: int | None = None) -> str:
        """Redact a text. Past `most` characters it is cut, with a note that says so."""
        kept = text if most is None else text[: most + 4 * KB]  # no key is cut in two
        for value in self._known:
            kept = kept.replace(value, HIDDEN)
        kept = _SHAPES.sub(lambda found: found[found.lastindex or 0] + HIDDEN, kept)
        if most is None or len(text) <= most:
            return kept
        return f"{kept[:most]} [cut from {len(text):,} characters]"

    def has_credential(self, text: str) -> bool:
        """Tell whether a text holds a credential. Code such as `token=read()` does not count."""
        return any(key in text for key in self._known) or bool(re.search(_LITERALS, text))

    def redact_json(self, value: Any) -> Any:
        """Redact every string of a JSON value."""
        if isinstance(value, dict):
            return {key: self.redact_json(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.redact_json, value))
        return self(value) if isinstance(value, str) else value


def redact_assignments(command: str) -> str:
    """Hide what each variable is set to, unless that is a small number."""
    return re.sub(
        rf"(?<![\w-])([A-Za-z_]\w*=)(?!\d{{1,3}}(?:\s|$)){_VALUE}", rf"\1{HIDDEN}", command
    )
