"""The facts in a handbook: the marked part that is generated from the tree, and can be renewed."""

import hashlib
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from quire.core.text import KB, listed, one_line
from quire.project.checks import discover
from quire.project.index.store import IndexStore

_BLOCK = re.compile(r"(?ms)^<!-- quire:facts (\w+) [^\n]*-->\r?\n(.*?)^<!-- quire:end -->")
_MAX_FOLDERS = 15
_STYLE_FILES = (
    ".clang-format", ".clang-tidy", ".editorconfig", ".pre-commit-config.yaml", "ruff.toml",
    ".ruff.toml", ".flake8", ".fprettify.rc", ".JuliaFormatter.toml", "rustfmt.toml",
    ".prettierrc", "CONTRIBUTING.md", "CONTRIBUTING.rst",
)  # fmt: skip


def draft_opening(root: Path) -> str:
    """Return a title, and the first paragraph of prose in the README."""
    for readme in sorted(root.glob("[Rr][Ee][Aa][Dd][Mm][Ee]*")):
        with suppress(OSError), readme.open(encoding="utf-8-sig", errors="replace") as file:
            paragraphs = (each.strip() for each in re.split(r"\n\s*\n", file.read(16 * KB)))
            prose = (each for each in paragraphs if re.match(r"\**\w[^\n]{30}", each))
            if not readme.is_symlink() and (first := next(prose, None)):
                return f"# {root.name}\n\n{one_line(first, 400)}"
    return f"# {root.name}"


def generate_facts(root: Path, index: IndexStore, handbook: str) -> str:
    """Generate the facts, without any subject on which the user has a section of their own."""
    user_text = _BLOCK.sub("", handbook)
    entries = index.rows("SELECT path FROM files WHERE role = 'entry' ORDER BY length(path), path")
    styles = [f"`{name}`" for name in _STYLE_FILES if (root / name).is_file()]
    sections = {
        "Checks": [
            f"- {check.name}: `{' && '.join(map(shlex.join, check.commands))}`"
            for check in discover(root)
        ],
        "Layout": list(_describe_layout(index)),
        "Programs": [listed([f"`{path}`" for (path,) in entries], 8)] if entries else [],
        "Style": [f"Follow {', '.join(styles)}."] if styles else [],
    }
    due = {title: rows for title, rows in sections.items() if not has_section(user_text, title)}
    return "\n".join("\n".join([f"## {title}\n", *rows, ""]) for title, rows in due.items() if rows)


def has_section(handbook: str, title: str) -> bool:
    return bool(re.search(rf"(?im)^#+ +{re.escape(title)}\s*$", handbook))


def append_section(handbook: str, part: str) -> str:
    """Add a part after a blank line, and take nothing away."""
    gap = "" if handbook.endswith("\n\n") else "\n" if handbook.endswith("\n") else "\n\n"
    return f"{handbook}{gap}{part}\n"


def with_facts(handbook: str, facts: str) -> str:
    """Return the handbook with the facts added or renewed, unless the user has edited them."""
    mark = f"<!-- quire:facts {_digest(facts)} (`quire context refresh` renews this part) -->"
    block = f"{mark}\n{facts}<!-- quire:end -->"
    if (found := _BLOCK.search(handbook)) is None:
        return append_section(handbook, block)
    is_unedited = facts_state(handbook) == "generated"
    return handbook[: found.start()] + block + handbook[found.end() :] if is_unedited else handbook


def facts_state(handbook: str) -> str | None:
    """Return `generated` or `edited` for a handbook's facts, or None if it has none."""
    found = _BLOCK.search(handbook)
    return found and ("generated" if found[1] == _digest(found[2]) else "edited")


def _digest(text: str) -> str:
    return hashlib.sha256("".join(text.split()).encode(errors="replace")).hexdigest()[:8]


def _describe_layout(index: IndexStore) -> Iterator[str]:
    """Describe the largest folders. One that holds most of the project is split into its parts."""
    files = index.rows("SELECT path, language, lines, role FROM files WHERE lines > 0")
    tops = Counter[str]()
    for path, _, lines, _ in files:
        tops[path.partition("/")[0]] += lines
    folders: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with_code: set[str] = set()
    for path, language, lines, role in files:
        parts = path.split("/")[:-1]
        depth = 2 if parts and tops[parts[0]] > tops.total() / 2 else 1
        folders[folder := "/".join(parts[:depth]) or "."][language] += lines
        if role != "test":
            with_code.add(folder)
    largest = sorted(folders, key=lambda folder: -folders[folder].total())[:_MAX_FOLDERS]
    for folder in sorted(largest):
        languages = ", ".join(name for name, _ in folders[folder].most_common(3))
        about = f"about {float(f'{folders[folder].total():.1g}'):,.0f} lines of {languages}"
        yield f"- `{folder}/`: {'' if folder in with_code else 'tests, '}{about}"
