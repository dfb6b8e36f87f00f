"""Judging whether a name and a value are those of a secret."""

import re
from functools import lru_cache
from typing import Literal
from urllib.parse import unquote

from quire.core.patterns import lazy_pattern

NameKind = Literal["password", "token", "key"]
"""What a name says of its value. A mere `key` is as often that of a table or a cache."""

_WORDS = lazy_pattern(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_NAME_PARTS = ("key", "token", "secret", "pass", "pw", " pat ", "jwt", "credential", "auth")
_PASSWORD = lazy_pattern(r"(passw(or)?d|passphrase)s?( |$)|(\w (pass|pwd|pw)|(ssh|db|pg)pass)$")
_TOKEN = lazy_pattern(
    r"(token|secrets?|\bjwt)( |$)|(\w pat|credentials?|authorization|(api|access|auth) tokens)$"
    r"|(api|access|private|secret|openai|licen[cs]e|auth|encryption|signing|master) ?keys?( |$)"
)
_KEY = lazy_pattern(r"\w (key|auth)$")
# A name that ends in one of these tells something about a secret, and does not hold it.
_ABOUT = lazy_pattern(
    r"\b(file|path|dir|home|ur[il]|endpoint|host|id|name|user|len|length|size|count|limit|type|"
    r"timeout|ttl|expiry|env|var|command|cmd|helper|backend|header|prefix|field|pattern|regex|re|"
    r"algorithm|method|mode|version|sha|commit|rev|digest|checksum|uuid)s?( \d+)?$"
    r"|^(max|min|num|n|use|is|has|no|[be]os|pad|unk) |\b(public|pub|publishable) ?key"
    r"|\b(first|second|third|last|final|single|multi|two|forward|backward|low|high|band|llvm|opt|"
    r"tests?|tol|residual|all|files?|glob|name) pa(ss|t)$"
)
_PATH = lazy_pattern(r"(~|\.\.?|/[a-z0-9_.-]+|/Users|/Volumes)/|[\w./-]+\.(pem|key|json|txt)$")
_SETTING = lazy_pattern(
    r"(?i)\.?(true|false)\.?|yes|no|on|off|none|null|nil|auto|\d{0,3}|[\w./-]*\*\.\w{1,5}"
    r"|[-+]?(\d{0,4}\.\d+|\d{1,2}\.?(?=[ed]))([ed][-+]?\d{1,3})?"
)
_PARAMETERS = lazy_pattern(r"([A-Z][a-z]{0,2}\d+([ep]\d+)?_?){4,}")  # as in `Re100Pr07Nx128Ny64`
_PLACEHOLDER = lazy_pattern(
    r"(?i)^(\$[a-z_]+\d?$|\$[{(]|\$\d$|[{<\[]|%[(\w]+[)%]|%s$|@\w+@)|\.\.\.|…|\*\*\*|xxxx"
    r"|(?-i:example)|placeholder|change.?(me|this)|redacted"
    r"|^(your|insert|replace|dummy|fake)[_ -]|[_ -]here$"
    r"|^(my|your|the|some|test)?[_-]?(pass(w(or)?d)?|pwd?|secret|token|(api[_-]?)?key|value)$"
)
URL_USERINFO = lazy_pattern(r"""://([^\s/:@"'<>]{0,256}+)(?::([^\s/"'<>]{1,1024}))?@(?=[\w\[$])""")
"""The user and the password of an address."""


def _words(name: str) -> str:
    return " ".join(_WORDS.findall(name)).lower()


def describes_only(name: str) -> bool:
    """Tell whether a name is of something harmless, as `TOKEN_FILE` and `GIT_SHA` are."""
    return bool(_ABOUT.search(_words(name)))


@lru_cache(maxsize=1024)
def name_kind(name: str) -> NameKind | None:
    """Return the kind of secret that a variable, a key or an option of this name holds."""
    words = _words(name)
    if not any(part in f"{words} " for part in _NAME_PARTS):
        return None  # which also spares compiling the patterns
    if _ABOUT.search(words):
        return None
    if _PASSWORD.search(words):
        return "password"
    return "token" if _TOKEN.search(words) else "key" if _KEY.search(words) else None


def is_random(value: str) -> bool:
    """Tell whether a value looks generated: it is hexadecimal, or its "words" are very short."""
    words = _WORDS.findall(value)
    length = sum(map(len, words))
    digits = sum(map(str.isdigit, words))
    if length < 8 or digits == len(words) or " " in value or _PARAMETERS.fullmatch(value):
        return False
    if length >= 20 and digits > 1 and value.isalnum() and value in (value.lower(), value.upper()):
        return length / len(words) < 6  # letters of one case make longer runs
    if length >= 20 and sum(map(value.count, "_-.")) <= length // 7:
        return length / len(words) < (3.9 if digits > 1 else 3.3)
    return digits > 0 and length / len(words) < 3


def is_path(value: str) -> bool:
    return bool(_PATH.match(value))


def is_placeholder(value: str) -> bool:
    """Tell whether a value is a switch, or stands for one that is given elsewhere."""
    return bool(_SETTING.fullmatch(value) or _PLACEHOLDER.search(value))


def is_distinctive(value: str) -> bool:
    """Tell whether a value can be hidden wherever it occurs, which `postgres` or `8000` cannot."""
    is_plain = re.fullmatch(r"[A-Za-z_ -]+|[\d.]+", value)
    return len(value) >= (12 if is_plain else 6) and not is_placeholder(value)


def secrets_of_variable(name: str, value: str) -> list[str]:
    """Return the secrets in a variable: its whole value, or the passwords of its addresses."""
    value = value.strip()
    found = [
        spelling
        for user, password in URL_USERINFO.findall(value)
        if password or (len(user) >= 16 and is_random(user))
        for spelling in (password or user, unquote(password or user))
    ]
    kind = name_kind(name)
    if not kind or _SETTING.fullmatch(value) or is_path(value):
        return found
    if kind != "password" and value.startswith(("*", "^", "(")):  # `_PAT` may be a pattern
        return found
    return [*found, value] if kind != "key" or (len(value) >= 16 and is_random(value)) else found
