"""Finding secrets by their shapes.

Each search starts with a literal, which `re` finds quickly, and looks only a bounded way ahead
unless it then goes on from there. The time is therefore linear in the text.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from quire.core.patterns import lazy_pattern
from quire.core.text import Span
from quire.workspace.secrets import names
from quire.workspace.secrets.private_keys import private_key_spans

_TOKEN_STARTS = {
    "gh": r"[opsur]_[A-Za-z0-9]{20}",  # GitHub
    "github_pat_": r"\w{20}",
    "gl": r"(?:pat|ptt|rt|dt|cbt)-[\w-]{20}",  # GitLab
    "hf_": r"(?=[a-z0-9]{0,20}[A-Z])[A-Za-z0-9]{24}",  # Hugging Face
    "sk-": r"[\w-]{20}",  # OpenAI, Anthropic and many others
    "sk_": r"(?:live|test)_\w{16}",  # Stripe
    "gsk_": r"\w{20}",  # Groq
    "xox": r"[abeprs]-[\w-]{16}",  # Slack
    "AKIA": r"[A-Z0-9]{16}\b",  # AWS
    "ASIA": r"(?=[A-Z]{0,15}\d)[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{30}",  # Google
    "ya29.": r"[\w-]{20}",
    "npm_": r"[A-Za-z0-9]{30}",
    "pypi-AgE": r"[\w-]{20}",
    "dckr_pat_": r"[\w-]{20}",  # Docker Hub
    "hvs.": r"[\w-]{20}",  # Vault
    "AGE-SECRET-KEY-1": r"\w{20}",
    "eyJ": r"[\w-]{10,1024}+\.eyJ[\w-]{10,}+\.?",  # a JSON web token
    "hooks.slack.com/services/": r"\w{6,16}/\w{6,16}/\w{16}",
}
_STARTS_OF_WORDS = ("sk-", "sk_", "gsk_", "gl", "npm_")  # with which names start too
_ASSIGNED = r"""[\w-]{0,32}+(?P<sign>\\?["']?\]?[ \t]{0,32}+(?::=|=>|[=:](?![=:]))[ \t]{0,32}+| )"""
_NAME_PARTS = ("key", "token", "secret", "pass", "pw", "_pat", "jwt", "credential", "auth")
_NAME_CHARACTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
_VALUE = lazy_pattern(
    r"""\\?"((?:[^"\\\n]|\\[^"\n])*+)|'([^'\n]*+)|((?:[^\s"'`\\]|\\[^\snr"])*+)"""
)
_CODE = lazy_pattern(
    r"[$&*(!-]|[A-Za-z_][\w.:>-]*+[(\[<]|[A-Za-z_]\w*+(\.[A-Za-z_]\w*+)+$"
    r"|[\w.]*+[,)]+$"
)
_MADE_UP = lazy_pattern(r"(?i)(^|[_-])(test|fake|dummy|mock)\d*([_-]|$)|^[a-z_-]+[_-]key$")
_CHOSEN_PASSWORD = lazy_pattern(r"(?=.*\d)(?=.*[a-z])(?!.*(?i:pass|pwd))[A-Za-z\d!@#%^&*+?-]{8,}")
_CONSTANT = lazy_pattern(r"[A-Z_]++\d*+([_+*/-][A-Z0-9_+*/-]*+)?$|0x|[\d.]{1,5}$")
_SCHEME = lazy_pattern(r"(?:earer|: Basic|: [Tt]oken) ([\w.~+/=-]{8,}+)")
_LAST_SETTING = lazy_pattern(r"""=(?<=[A-Z0-9]=)["']?([\w+/-]{20,}+=*+)["']?\r?$""", re.MULTILINE)
_JUDGED = 200  # characters of a value


@lru_cache(maxsize=2)  # a file is searched before it is read, and then as the result
def shape_spans(text: str, *, eager: bool) -> tuple[Span, ...]:
    """Return what is shaped like a secret. With `eager`, so is any value under a secret's name."""
    return (
        *private_key_spans(text),
        *_tokens(text, eager),
        *_url_passwords(text, eager),
        *_assigned_values(text, eager),
        *_generated_settings(text),
    )


def _tokens(text: str, eager: bool) -> Iterator[Span]:
    for start, rest in _TOKEN_STARTS.items():
        if start not in text:  # which also spares compiling the pattern
            continue
        literal = re.escape(start)
        alone = rf"(?:(?<![A-Za-z0-9_]{literal})|(?<=\\n{literal}))"
        for found in re.finditer(rf"{literal}{alone}{rest}[\w-]*+", text, re.ASCII):
            body = found[0][len(start) : _JUDGED]
            is_generated = start not in _STARTS_OF_WORDS or names.is_random(body)
            if eager or (is_generated and not names.is_placeholder(body)):
                yield found.span()
    for found in _SCHEME.finditer(text) if "earer " in text or "uthorization" in text else ():
        if eager or names.is_random(found[1][:_JUDGED]) or _is_long_with_digits(found[1]):
            yield found.span(1)


def _is_long_with_digits(value: str) -> bool:
    return len(value) >= 16 and value.isalnum() and sum(map(str.isdigit, value)) > 3


def _url_passwords(text: str, eager: bool) -> Iterator[Span]:
    for found in names.URL_USERINFO.finditer(text):
        user, password = found.groups("")
        if eager:
            yield found.start(1), found.end() - 1
            continue
        if len(user) >= 20 and names.is_random(user):
            yield found.span(1)
        if len(password) >= 4 and password != user and not names.is_placeholder(password):
            yield found.span(2)


def _assigned_values(text: str, eager: bool) -> Iterator[Span]:
    """Yield the values in `NAME=value`, `name: value`, `--name value` and the like."""
    folded = text.encode("ascii", "replace").lower().decode()  # of the same length
    for part in filter(folded.__contains__, _NAME_PARTS):
        done = 0
        for found in re.finditer(part + _ASSIGNED, folded):
            at, start = found.span("sign")
            if start < done:
                continue
            name = _name_before(text, at)
            if found["sign"] == " " and not name.startswith("--"):
                continue
            if (kind := names.name_kind(name)) and (
                span := _secret_value(text, start, name, kind, found["sign"], eager)
            ):
                done = span[1]
                yield span


def _generated_settings(text: str) -> Iterator[Span]:
    """Yield random letters of both cases and digits from a `.env` line, whatever its name."""
    for found in _LAST_SETTING.finditer(text):
        name = _name_before(text, found.start())
        value = found[1][:_JUDGED]
        is_mixed = all(any(map(kind, value)) for kind in (str.islower, str.isupper, str.isdigit))
        has_run = re.search(r"[A-Za-z0-9+]{16}", value) and not names.is_path(value)
        is_setting = name.isupper() and not names.describes_only(name)
        if is_setting and is_mixed and has_run and names.is_random(value):
            yield found.span(1)


def _name_before(text: str, end: int) -> str:
    before = text[max(0, end - 80) : end].rpartition("\\n")[2]
    return before[len(before.rstrip(_NAME_CHARACTERS)) :]


def _secret_value(
    text: str, start: int, name: str, kind: names.NameKind, sign: str, eager: bool
) -> Span | None:
    """Return the span of the value at `start`, if it is a literal that seems to be a secret."""
    found = _VALUE.match(text, start, start + _JUDGED)
    assert found is not None
    assert found.lastindex
    value = found[found.lastindex]
    first = found.start(found.lastindex)
    is_quoted = first > start
    is_env_style = sign == "=" and name.isupper()
    if not is_quoted:
        value = value.rstrip(";") if is_env_style else re.split(r"[,;)}]|&\w+=", value)[0]
    if eager:
        is_secret = bool(value) and (is_quoted or sign in ("=", " ") or not value.isalpha())
        is_secret &= value[:1] != "["  # it is hidden already
    else:
        may_be_code = not (is_quoted or (is_env_style and names.is_random(value)))
        is_secret = _is_literal(value, may_be_code) and _seems_secret(value, kind, is_env_style)
    if not is_secret:
        return None
    if first + len(value) == start + _JUDGED and (whole := _VALUE.match(text, start)):
        return first, whole.end()
    return first, first + len(value)


def _is_literal(value: str, may_be_code: bool) -> bool:
    """Tell whether a value is neither code, a path, an address nor a placeholder."""
    if names.is_placeholder(value) or names.is_path(value) or "://" in value:
        return False
    return not (
        value.startswith(("-----", "(?", "^(", "^[")) or (may_be_code and _CODE.match(value))
    )


def _seems_secret(value: str, kind: names.NameKind, is_env_style: bool) -> bool:
    """Judge a literal. Only in the style of a `.env` file may a secret look like a word."""
    if kind == "key":
        is_mixed = value not in (value.lower(), value.upper())
        return len(value) >= 20 and (is_env_style or is_mixed) and names.is_random(value)
    if len(value) >= (8 if kind == "password" else 16) and names.is_random(value):
        return True
    if kind == "password" and _CHOSEN_PASSWORD.fullmatch(value) and not _MADE_UP.search(value):
        return True
    is_long = len(value) >= (4 if kind == "password" else 6)
    return is_env_style and is_long and not (_CONSTANT.match(value) or _MADE_UP.search(value))
