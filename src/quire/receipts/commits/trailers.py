"""Trailers: the lines that Quire adds to a commit message."""

import re
from collections.abc import Collection, Iterable
from typing import Literal, get_args

from quire.settings.schema import Attribution

IDENTITY = "Quire <noreply@quire.invalid>"
EVIDENCE = "Quire-Evidence"

Role = Literal["Assisted-by", "Tested-by", "Reviewed-by", "Co-authored-by"]

_SCHEME = "receipt-v1/sha256:"
_ROLE = rf"({'|'.join(get_args(Role))})[ \t]*:[ \t]*{re.escape(IDENTITY)}"
_QUIRE_TRAILER = rf"(?im)^[ \t]*(?:{_ROLE}|{EVIDENCE}[ \t]*:).*(?:\n|\Z)"


def roles_for(
    attribution: Attribution,
    *,
    assisted: bool,
    authored: bool,
    tested: bool = False,
    reviewed: bool = False,
) -> list[Role]:
    """Return the roles earned. Quire has `assisted` but not `authored` what a delegate wrote."""
    earned: dict[Role, bool] = {
        "Assisted-by": assisted,
        "Tested-by": tested,
        "Reviewed-by": reviewed,
        "Co-authored-by": authored and attribution.co_author,
    }
    return [role for role, is_earned in earned.items() if is_earned]


def role_trailers(roles: Iterable[Role]) -> list[str]:
    return [f"{role}: {IDENTITY}" for role in roles]


def evidence_trailer(digest: str) -> str:
    return f"{EVIDENCE}: {_SCHEME}{digest}"


def split_evidence(trailers: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the digests that these trailers name, and the other trailers."""
    start = evidence_trailer("")
    every = list(trailers)
    digests = [each.removeprefix(start) for each in every if each.startswith(start)]
    return digests, [each for each in every if not each.startswith(start)]


def remove_claims(message: str, roles: Collection[Role]) -> str:
    """Remove Quire's trailers from a message, except these roles in any letter case."""
    kept = {role.lower() for role in roles}
    text = message.replace("\r\n", "\n")
    return re.sub(
        _QUIRE_TRAILER, lambda line: line[0] if (line[1] or "").lower() in kept else "", text
    )


def claims_in(text: str) -> list[str]:
    """Return each line that looks like a trailer of Quire's, even if git would not parse it."""
    return [
        f"{line[1]}: {IDENTITY}" if line[1] else line[0].strip()
        for line in re.finditer(_QUIRE_TRAILER, text)
    ]
