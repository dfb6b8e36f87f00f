"""A handbook's `@file` imports, which are followed inside the project."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from quire.agent.tool_environment import ToolEnvironment
from quire.core.errors import describe_error
from quire.handbook.files import HandbookPage, without_comments
from quire.safety.paths import has_secret_name
from quire.storage.reading import read_text
from quire.workspace.files import real_path

MAX_HOPS = 4
MAX_CHARACTERS = 128_000
"""The length at which a handbook takes no more imports. It is several times any prompt's room."""

_MENTION = re.compile(r"(?<![^\s(*])@((?:\\ |[^\s#`\0])+)")
_MARKDOWN = (".md", ".mdc", ".markdown")


def with_imports(
    page: HandbookPage, seen: set[Path], tool_env: ToolEnvironment, warn: Callable[[str], object]
) -> HandbookPage:
    """Return a page followed by the files that it imports, the nearest first, all redacted.

    `seen` has the real paths that the model already gets, and gains those that are imported.
    """
    root = real_path(tool_env.root)
    text = tool_env.redact(page.text)
    seen.add(real_path(page.path))
    pending = deque((page.path, each, 1) for each in _imported_paths(page))
    while pending and len(text) < MAX_CHARACTERS:
        importer, path, hops = pending.popleft()
        if (real := real_path(path)) in seen:
            continue
        try:
            if hops > MAX_HOPS:
                raise ValueError(f"imports go only {MAX_HOPS} deep")
            imported = _read_import(path, real, root, tool_env)
        except (OSError, ValueError) as error:
            why = describe_error(error) if isinstance(error, OSError) else error
            warn(f"{importer} imports {path}, which is left out: {why}.")
            continue
        seen.add(real)
        text += f"\n\n# Imported: {real.relative_to(root)}\n\n{imported.text}"
        if real.suffix.lower() in (*_MARKDOWN, ".txt", ""):  # elsewhere `@` is the file's syntax
            pending += ((real, each, hops + 1) for each in _imported_paths(imported))
    return HandbookPage(page.path, text)


def _read_import(path: Path, real: Path, root: Path, tool_env: ToolEnvironment) -> HandbookPage:
    """Read a file without its secrets, or raise `ValueError` with the reason not to."""
    from quire.workspace.secrets.files import is_secret_file

    if not real.is_relative_to(root):
        raise ValueError("it is outside the project")
    if not real.is_file():
        raise ValueError("there is no such file")
    policy = tool_env.safety_rules.paths
    for each in (Path(os.path.normpath(path)), real):
        if has_secret_name(each) or is_secret_file(each.name) or policy.is_hidden(each):
            raise ValueError("it may hold secrets")
    is_markdown = real.suffix.lower() in _MARKDOWN
    dotted = {part.lower() for part in real.relative_to(root).parts if part.startswith(".")}
    if real.name.startswith(".") or ".git" in dotted or (dotted and not is_markdown):
        raise ValueError("it is a hidden file")
    if "\0" in (text := read_text(real, MAX_CHARACTERS)):
        raise ValueError("it is not UTF-8 text")
    text = without_comments(text) if is_markdown else text
    return HandbookPage(real, tool_env.redact(text.strip()))


def _imported_paths(page: HandbookPage) -> Iterator[Path]:
    """Yield the paths that a page mentions outside its code spans and code blocks."""
    text = page.text[:MAX_CHARACTERS]
    if not any(_mentioned_paths(text, page.path.parent)):
        return
    from markdown_it import MarkdownIt

    parser = MarkdownIt("zero").enable(
        ["backticks", "blockquote", "code", "fence", "heading", "list"]
    )
    for block in parser.parse(text):
        for span in (span for span in block.children or () if span.type == "text"):
            yield from _mentioned_paths(span.content, page.path.parent)


def _mentioned_paths(text: str, folder: Path) -> Iterator[Path]:
    """Yield what follows each `@`, unless it is no file and may be a person or a package."""
    for word in _MENTION.findall(text):
        name = word.replace("\\ ", " ").rstrip(".,;:!?)*'\"")
        path = folder / re.sub(r"\A~(?=/)", lambda _: str(Path.home()), name)
        if os.path.isfile(path) or name.lower().endswith(_MARKDOWN):  # noqa: PTH113
            yield path
