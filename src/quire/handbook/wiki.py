"""The wiki on disk: a page for each large part of the code, and what each was written from."""

import hashlib
import json
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from quire.core.records import Record, to_json
from quire.core.text import one_line, repair_unicode
from quire.handbook.files import read_page
from quire.settings.paths import PROJECT_FOLDER
from quire.storage.reading import read_stored, read_text
from quire.workspace.files import create_quire_folder

FORMAT_VERSION = 1
FOLDER = f"{PROJECT_FOLDER}/wiki"
PAGES = {"simple": 4, "medium": 10, "detailed": 24}

_SMALLEST_PART = 50  # lines
_MAX_SOURCES = 30
_LIST_MARK = "A model wrote these pages. Quire writes this list anew."


class PageDigests(Record, frozen=True):
    """The digests of a page's sources and of its text, when it was written."""

    sources: str
    text: str
    summary: str


class WikiState(Record, frozen=True):
    """The wiki's `meta.json`. `folders` are those that get a page, and the empty one is the top."""

    version: int
    folders: list[str]
    pages: dict[str, PageDigests] = {}


def plan_folders(lines: Mapping[str, int], depth: str) -> list[str]:
    """Choose folders for pages, by splitting whichever page would cover the most lines."""
    total = sum(lines.values())
    folders = [""]
    max_pages = PAGES.get(depth) or (4 if total < 20_000 else 10 if total < 200_000 else 24)
    while len(parts := sources_by_folder(list(lines), folders)) < max_pages:
        sizes = Counter[str]()
        for folder, paths in parts.items():
            for path in paths:
                name, slash, _ = path.removeprefix(f"{folder}/").partition("/")
                if slash:
                    sizes[posixpath.join(folder, name)] += lines[path]
        if not sizes or (largest := sizes.most_common(1)[0])[1] < _SMALLEST_PART:
            break
        folders.append(largest[0])
    return sorted(folders)


def sources_by_folder(paths: Sequence[str], folders: Sequence[str]) -> dict[str, list[str]]:
    """Group files under the deepest of the folders that holds them."""
    parts: dict[str, list[str]] = {}
    deepest_first = sorted(folders, key=len, reverse=True)
    for path in paths:
        folder = next((each for each in deepest_first if path.startswith(f"{each}/")), "")
        parts.setdefault(folder, []).append(path)
    return dict(sorted(parts.items()))


def search_pages(root: Path, query: str) -> list[str]:
    """Describe the pages that hold all of these words."""
    words = query.lower().split()
    lines = []
    for page in filter(None, map(read_page, sorted((root / FOLDER).glob("*.md")))):
        summary = re.search(r"(?m)^summary: (.*)", page.text)
        if all(word in page.text.lower() for word in words):
            lines.append(f"{FOLDER}/{page.path.name}" + (f": {summary[1]}" if summary else ""))
    return lines


class Wiki:
    """The wiki's folder: its pages, their list, and the record of what each was written from."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folder = root / FOLDER
        self.meta = WikiState(FORMAT_VERSION, [])
        if (path := self._folder / "meta.json").exists():
            self.meta = read_stored(path, WikiState, newest=FORMAT_VERSION, remedy="Delete it")

    def page_path(self, folder: str) -> str:
        return f"{FOLDER}/{folder.replace('/', '--')}{'.part' if folder else 'top'}.md"

    def state(self, folder: str, sources: str) -> str:
        """Return `missing`, `stale`, `current` or `edited`. An edited page stays the user's."""
        written = self.meta.pages.get(folder)
        path = self._root / self.page_path(folder)
        if not path.exists():
            return "missing"
        if not written or written.text != _digest(read_text(path)):
            return "edited"
        return "current" if written.sources == sources else "stale"

    def hash_sources(self, paths: Sequence[str]) -> str:
        digest = hashlib.sha256()
        for path in sorted(paths):
            with suppress(OSError):
                digest.update(to_json(path) + (self._root / path).read_bytes())
        return digest.hexdigest()[:16]

    def write(self, folder: str, paths: Sequence[str], sources: str, body: str) -> None:
        """Write a folder's page. `sources` is the digest of the `paths` that it describes."""
        prose = (line for line in body.splitlines() if line.strip() and line[0] not in "#`")
        summary = one_line(re.split(r"(?<=\.) ", next(prose, ""))[0], 200)
        title = folder or self._root.name
        front = {"title": title, "summary": summary, "sources": paths[:_MAX_SOURCES]}
        keys = (f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in front.items())
        text = repair_unicode("\n".join(["---", *keys, "---", "", body.strip(), ""]))
        create_quire_folder(self._root, "wiki")
        (self._root / self.page_path(folder)).write_text(text, "utf-8")
        self.meta.pages[folder] = PageDigests(sources, _digest(text), summary)

    def save(self, folders: Sequence[str], in_use: Sequence[str]) -> None:
        """Remove the pages of parts that have gone, and write the list of the rest."""
        for folder in self.meta.pages.keys() - set(in_use):
            if self.state(folder, "") == "stale":
                (self._root / self.page_path(folder)).unlink()
            del self.meta.pages[folder]
        self.meta = WikiState(FORMAT_VERSION, list(folders), dict(sorted(self.meta.pages.items())))
        rows = (
            f"- [{folder or '.'}/](<{posixpath.basename(self.page_path(folder))}>): {page.summary}"
            for folder, page in self.meta.pages.items()
        )
        wiki_folder = create_quire_folder(self._root, "wiki")
        if not (present := read_page(wiki_folder / "index.md")) or _LIST_MARK in present.text:
            text = "\n".join([f"# {self._root.name}\n\n{_LIST_MARK}\n", *rows, ""])
            (wiki_folder / "index.md").write_text(repair_unicode(text), "utf-8")
        (wiki_folder / "meta.json").write_bytes(msgspec.json.format(to_json(self.meta)) + b"\n")


def _digest(text: str) -> str:
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()[:16]
