"""Searching the manual that is installed with Quire."""

import math
import re
from pathlib import Path

_FOLDER = Path(__file__).parents[2] / "docs"


def search_manual(query: str, most: int) -> str:
    """Return the sections that fit best. Rare words, and words in a heading, count for more."""
    sections = [
        f"[{page.name}] {section.strip()}"
        for page in sorted(_FOLDER.glob("*.md"))
        for section in re.split(r"^(?=## )", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    ]
    scores = dict.fromkeys(sections, 0.0)
    for word in set(re.findall(r"\w+", query.casefold())):
        holders = [section for section in sections if word in section.casefold()]
        for section in holders:
            in_heading = word in section.partition("\n")[0].casefold()
            scores[section] += math.log(1 + len(sections) / len(holders)) * (1 + in_heading)
    if best := sorted(filter(scores.get, sections), key=lambda section: -scores[section])[:most]:
        return "\n\n".join(best)
    headings = (section.partition("\n")[0] for section in sections)
    advice = "No section fits the query. This is Quire's manual: search the project with grep."
    return "\n".join([advice, "The sections:", *headings])
