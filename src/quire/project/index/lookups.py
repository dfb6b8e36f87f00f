"""Queries on the code index. Each answer is a line for a model to read."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from os.path import commonprefix
from pathlib import Path, PurePosixPath

from quire.core.errors import ToolError
from quire.core.records import Record
from quire.core.text import format_count, format_list, one_line
from quire.project.index.records import words_in
from quire.project.index.store import IndexStore, leaf_of
from quire.workspace.walk import compile_glob


class ImportGraph:
    """The imports between files, resolved by name alone since no build is consulted."""

    def __init__(self, store: IndexStore) -> None:
        self._store = store
        self._files_named = cache(self._with_leaf)

    def dependencies(self, path: str) -> tuple[list[str], list[str]]:
        """Return the project's files that one imports, and the names of the rest."""
        query = "SELECT DISTINCT text, wanted FROM imports JOIN files ON id = file WHERE path = ?"
        own = dict[str, None]()
        others = dict[str, None]()
        for text, wanted in self._store.rows(query, path):
            found = self._resolve(path, wanted)
            own |= dict.fromkeys(found)
            if text and not found:
                others[text] = None
        return sorted(own.keys() - {path}), sorted(others)

    def dependents(self, path: str) -> list[str]:
        query = """SELECT DISTINCT path, wanted FROM imports JOIN files ON id = file WHERE leaf IN
            (SELECT leaf FROM names JOIN files ON id = file WHERE path = ?)"""
        rows = self._store.rows(query, path)
        return sorted({who for who, wanted in rows if path in self._resolve(who, wanted)} - {path})

    def _resolve(self, importer: str, wanted: str) -> list[str]:
        """Return the files that an import means: the nearest of its name, or a whole Go package."""
        for name in filter(None, wanted.split("\n")):
            matches = [
                p
                for full, p in self._files_named(leaf_of(name))
                if self._is_match(name, full, importer)
            ]
            if len(matches) > 1 and not importer.endswith(".go"):
                matches.sort(key=lambda p: (-commonprefix([p, importer]).count("/"), len(p)))
                return matches[:1]
            if matches:
                return matches
        return []

    def _is_match(self, name: str, full: str, importer: str) -> bool:
        if name[0] == "/" or not full.endswith(f"/{name}"):
            return name == full
        # In Python, `import json` cannot mean a json.py within a package.
        package = f"{full.removesuffix(name)}__init__"
        return not (importer.endswith(".py") and package in dict(self._files_named("__init__")))

    def _with_leaf(self, leaf: str) -> list[tuple[str, str]]:
        return self._store.rows(
            "SELECT name, path FROM names JOIN files ON id = file WHERE leaf = ?", leaf
        )


_MAX_CANDIDATES = 2_000
_SYMBOLS = "SELECT path, line, last_line, kind, within, name, signature, role FROM symbols"
_VALUES = ("var", "const", "macro")
_LETTERS = {"Julia": "∇∂′\u0300-\u036f", "Java": "$", "JavaScript": "$", "TypeScript": "$"}
"""What a name may hold besides letters, digits and underscores."""


class IndexSummary(Record, frozen=True, omit_defaults=False):
    """The size of an index, with the lines of each language and the fault of each unparsed file."""

    files: int
    lines: int
    symbols: int
    languages: dict[str, int]
    unparsed: dict[str, str]


def summarize_index(store: IndexStore) -> IndexSummary:
    rows = store.rows("SELECT language, lines FROM files WHERE language != '' AND NOT is_skipped")
    lines = Counter[str]()
    for language, count in rows:
        lines[language] += count
    ((symbols,),) = store.rows("SELECT count(*) FROM symbols")
    faults = store.rows(
        "SELECT path, fault FROM files WHERE fault != '' ORDER BY -is_skipped, path"
    )
    return IndexSummary(len(rows), lines.total(), symbols, dict(lines.most_common()), dict(faults))


class IndexQueries:
    """The modes of `code_nav`, a method each. They say nothing of a file that is `hidden`."""

    def __init__(self, store: IndexStore, root: Path, hidden: Callable[[Path], bool]) -> None:
        self._store = store
        self._root = root
        self._hidden = hidden

    def symbol(self, query: str) -> Iterator[str]:
        """Find a name: definitions before declarations, and the exact spelling before others.

        Names that only contain the query are given if none equals it.
        """
        within, written = _split_qualified(query)
        name = written.removeprefix("@") or written
        sql = f"{_SYMBOLS} JOIN files ON id = file WHERE"
        rows = self._store.rows(f"{sql} name = ?", name)
        if not rows:
            like = "%" + re.sub(r"[%_\\]", r"\\\g<0>", name).replace("*", "%") + "%"
            names = r"SELECT rowid FROM symbols WHERE name LIKE ? ESCAPE '\' LIMIT ?"
            rows = self._store.rows(f"{sql} symbols.rowid IN ({names})", like, _MAX_CANDIDATES)
        rows = [r for r in rows if r[3] == "macro" and name != written] or rows
        if within:
            rows = [r for r in rows if self._is_shown(r[0])]
            owned = [r for r in rows if _is_within(within, r[0], r[4])]
            if rows and not owned:
                yield f"None is in `{within}`. These have another owner, or none:"
            elif others := len(rows) - len(owned):
                yield f"Ask for `{written}` to see {others} more, with another owner or none."
            rows = owned or rows
        rows.sort(key=lambda r: (len(r[5]), r[3] == "decl", r[7] == "test", r[5] != name, r[:2]))
        for path, line, last, kind, owner, _, signature, _ in rows:
            if self._is_shown(path):
                what = f"{kind} in {owner}" if owner else kind
                yield f"{path}:{_line_range(line, last)} {what}: {signature}"

    def outline(self, query: str) -> Iterator[str]:
        """List a file's definitions. A run of variables, constants or macros shares a line."""
        path = self._resolve_parsed_path(query)
        names = list[str]()
        for (fault,) in self._store.rows(
            "SELECT fault FROM files WHERE path = ? AND fault != ''", path
        ):
            yield f"This may be incomplete, as the file is {fault}."
        sql = f"{_SYMBOLS} JOIN files ON id = file WHERE path = ? ORDER BY line"
        ends: list[int] = []
        for _, line, last, kind, _, name, signature, _ in self._store.rows(sql, path):
            ends = [end for end in ends if end >= line]
            if kind in _VALUES:
                names += [f"{'  ' * len(ends)}{line} {name}" if not names else name]
                continue
            if names:
                yield (format_list(names, 30))
            yield f"{'  ' * len(ends)}{_line_range(line, last)} {one_line(signature, 110)}"
            names = []
            ends = [*ends, last]
        if names:
            yield (format_list(names, 30))

    def references(self, query: str) -> Iterator[str]:
        """Find a name in code, and not in comments. In Fortran, its letter case is free."""
        within, name = _split_qualified(query)
        if within:
            yield (f"Every `{name}` counts, whether or not it is in `{within}`.")
        word = max(words_in(name), key=len, default="")
        # The GLOB only saves time: it skips to the word's first letter, where `instr` would crawl.
        sql = """SELECT id, path, language FROM words JOIN files ON id = file
            WHERE text GLOB CASE language WHEN 'Fortran' THEN ?1 ELSE ?3 END
            AND instr(text, CASE language WHEN 'Fortran' THEN ?2 ELSE ?4 END)
            AND language != '' AND NOT is_skipped ORDER BY role = 'test', path"""
        patterns = (*_word_patterns(word.lower()), *_word_patterns(word))
        for file, path, language in self._store.rows(sql, *patterns):
            if self._is_shown(path):
                ((data,),) = self._store.rows("SELECT data FROM code WHERE file = ?", file)
                uses = _find_uses(zlib.decompress(data).decode(), name, language)
                yield from (f"{path}:{number}: {one_line(line, 120)}" for number, line in uses)

    def deps(self, query: str) -> Iterator[str]:
        own, others = ImportGraph(self._store).dependencies(self._resolve_parsed_path(query))
        yield from filter(self._is_shown, own)
        if others:
            yield (f"Not in the index: {format_list(others, 60)}")

    def dependents(self, query: str) -> Iterator[str]:
        return filter(self._is_shown, ImportGraph(self._store).dependents(self.resolve_path(query)))

    def path(self, query: str) -> Iterator[str]:
        return self._files("language != ''", query)

    def entries(self, query: str) -> Iterator[str]:
        return self._files("role = 'entry'", query)

    def unparsed(self, query: str) -> Iterator[str]:
        return self._files("fault != ''", query)

    @property
    def caveat(self) -> str:
        """A warning that answers may be incomplete, or "" if every file is indexed."""
        ((skipped, faulty),) = self._store.rows(
            "SELECT total(is_skipped), count(*) FROM files WHERE fault != ''"
        )
        counts = {"not indexed": int(skipped), "indexed only in part": faulty - int(skipped)}
        parts = [f"{format_count(n, 'file')} {state}" for state, n in counts.items() if n]
        return f'{", ".join(parts)}; see mode="unparsed".' if faulty else ""

    def _files(self, condition: str, part: str) -> Iterator[str]:
        """List the files that meet a condition, where `part` is in the path or globs its end."""
        part = self._relative(part).lower()
        fits = compile_glob(f"**/{part}")
        sql = f"""SELECT path, language, lines, fault FROM files
            WHERE {condition} ORDER BY -is_skipped, path"""
        for path, language, lines, fault in self._store.rows(sql):
            if (part in path.lower() or fits(path.lower())) and self._is_shown(path):
                facts = filter(None, (language, lines and f"{lines} lines", fault))
                yield f"{path} ({', '.join(facts)})"

    def _resolve_parsed_path(self, query: str) -> str:
        path = self.resolve_path(query)
        sql = "SELECT fault FROM files WHERE path = ? AND is_skipped"
        for (fault,) in self._store.rows(sql, path):
            raise ToolError(f"`{path}` is not indexed, as it is {fault}. Use grep or read.")
        return path

    def resolve_path(self, query: str) -> str:
        """Return the indexed file that a query names. The end of a path will do if it is unique."""
        wanted = self._relative(query)
        sql = """SELECT path FROM files WHERE substr('/' || path, -length(?1)) = ?1
            AND (language != '' OR is_skipped) ORDER BY path"""
        found = [p for (p,) in self._store.rows(sql, f"/{wanted}") if self._is_shown(p)]
        if wanted in found or len(found) == 1:
            return wanted if wanted in found else found[0]
        if found:
            raise ToolError(f"`{query}` fits several files: {format_list(found, 10)}. Give one.")
        raise ToolError(f"`{query}` is not a source file of the index. Give a file's path.")

    def _relative(self, path: str) -> str:
        return path.strip().removeprefix(f"{self._root}/").removeprefix("./")

    def _is_shown(self, path: str) -> bool:
        return not self._hidden(self._root / path)


def _word_patterns(word: str) -> tuple[str, str]:
    """Return a glob and a substring that find a word among those of a file."""
    return f"*{word[:200]}*", f" {word} " if word else " "


def _line_range(line: int, last: int) -> str:
    return f"{line}-{last}" if last > line else str(line)


def _split_qualified(query: str) -> tuple[str, str]:
    """Return the dotted owner, if there is one, and the name."""
    parts = re.split(r"::|\.:?(?=[^.])|[%#](?=\w)", query.strip().removesuffix("()"))
    *owners, name = list(filter(None, parts)) or [query]
    return ".".join(owners), name


def _is_within(wanted: str, path: str, owner: str) -> bool:
    """Tell whether `wanted` names a symbol's owner, which its file or folder may qualify."""
    file = PurePosixPath(path)
    names = (".".join(("", *module.parts, owner)) for module in (file.with_suffix(""), file.parent))
    return any(name.rstrip(".").lower().endswith(f".{wanted.lower()}") for name in names)


def _find_uses(code: str, name: str, language: str) -> Iterator[tuple[int, str]]:
    """Find the name where it is not part of a longer one, as `sort` is of Julia's `sort!`."""
    word = re.escape(name)
    letter = rf"[\w{_LETTERS.get(language, '')}]"
    more = letter + ("|!(?!=)" if language == "Julia" else "")
    whole = rf"{word}(?<!{letter}(?={letter}){word})(?!(?<={letter})(?:{more}))"
    number = 1
    start = 0
    flags = re.IGNORECASE if language == "Fortran" else re.NOFLAG
    for found in re.finditer(f"{whole}.*", code, flags):
        number += code.count("\n", start, found.start())
        start = code.rfind("\n", 0, found.start()) + 1
        yield number, code[start : found.end()]
