"""Telling the files that only people read, whose changes no test can check."""

import re

_PROSE = (
    r"(?i).*\.(md|markdown|rst|adoc|org|tex|bib)"
    r"|(.*/)?(readme|licen[cs]e|copying|changelog|changes|news|authors|notes|todo)(\.txt)?"
    r"|(.*/)?docs?/(?!(.*/)?(cmakelists|requirements)).*\.txt"
)


def is_prose(path: str) -> bool:
    """Tell whether a file is only for people to read, so that no test can check a change to it."""
    return bool(re.fullmatch(_PROSE, path))
