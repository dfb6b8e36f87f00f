"""Finding a project's `.env` files and their like, and reading the secrets in them."""

import re
from collections.abc import Collection, Iterator

from quire.core.patterns import lazy_pattern
from quire.workspace.secrets import names
from quire.workspace.secrets.shapes import shape_spans

_SECRET_FILE = lazy_pattern(
    r"(?i)(?!.*[._-](example|sample|template|dist)\b)"
    r"(\.env(rc)?([._-].*)?|.*\.env(\.\w+)?|\.flaskenv|\.dev\.vars|\.Renviron|env\.(c?sh|local)"
    r"|\.?(secrets?|credentials)(\.(sh|ya?ml|toml|json|ini))?|\.(npm|pypi|net|cdsapi)rc|\.pgpass"
    r"|\.git-credentials)"
)
_KEY_FILE = lazy_pattern(r"id_[a-z0-9_]+|.*\.(pem|key)")
_MAY_HOLD = "env secret credentials npmrc pypirc netrc cdsapirc .pgpass .vars id_ .pem .key".split()  # noqa: SIM905

_SETTING = lazy_pattern(
    r"""(?mx) ^[ \t#]*+ (?:(?:export|setenv|set|declare[ ]-x)[ \t]++)?
    ["']?([\w.-]++)["']? (?:[ \t]*+[=:][ \t]*+|[ \t]++)
    (?: "((?:\\.|[^"\\]){0,8192}+)" | '([^']{0,8192}+)' | ([^\n]*+) )"""
)
_NETRC_OR_PGPASS = lazy_pattern(r"(?m)\bpassword[ \t]++(\S++)|^(?:[^:\s]++:){4}(\S++)$")


def is_secret_file(name: str) -> bool:
    """Tell whether a file of this name is where secrets are kept."""
    return bool(_SECRET_FILE.fullmatch(name) or _KEY_FILE.fullmatch(name))


def select_secret_files(folder: str, listed: Collection[str]) -> list[str]:
    """Choose among the names in a folder, most of which have no such file."""
    has_any = any(map("/".join(listed).lower().__contains__, _MAY_HOLD))
    return list(filter(is_secret_file, listed)) if has_any else []


def secrets_in_file(name: str, text: str) -> set[str]:
    """Return the secrets of a file that can be hidden wherever they occur.

    In a file that is not for secrets, those are the generated values among the shapes.
    """
    text = re.sub(r"\r\n?", "\n", text) if "\r" in text else text
    found = {text[start:end] for start, end in shape_spans(text, eager=False)}
    if not _SECRET_FILE.fullmatch(name):
        return {value for value in found if len(value) >= 16 and names.is_random(value)}
    for variable, double, single, bare in _SETTING.findall(text):
        value = double or single or re.split(r"\s#", bare)[0].strip()
        found.update(_secrets_of_setting(variable, value))
    if name in (".netrc", ".pgpass"):
        found.update(map("".join, _NETRC_OR_PGPASS.findall(text)))
    return set(filter(names.is_distinctive, found))


def _secrets_of_setting(name: str, value: str) -> Iterator[str]:
    """Yield what a secret's name holds, and under any other name what looks generated."""
    if "PRIVATE KEY-----" in value:  # its lines are among the shapes, and its header is no secret
        return
    yield from names.secrets_of_variable(name, value)
    if "://" in value:
        runs = re.findall(r"[A-Za-z0-9]{20,}", value)
    elif names.is_path(value) or value.startswith("$") or names.describes_only(name):
        return
    else:
        runs = [word for word in value.split() if re.search(r"[A-Za-z0-9+]{16}", word)]
    yield from filter(names.is_random, runs)
