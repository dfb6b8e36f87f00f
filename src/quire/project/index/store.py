"""The index on disk. It is only a cache: one that is damaged or of another version is made anew."""

import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from quire.project.index.records import ScannedFile
from quire.storage.databases import open_database

FORMAT_VERSION = 4
"""Raised whenever a file would be read differently."""

_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY, path TEXT UNIQUE, stamp TEXT, language TEXT, lines INT, role TEXT,
    fault TEXT, is_skipped INT);
CREATE TABLE IF NOT EXISTS words (
    file INTEGER PRIMARY KEY REFERENCES files ON DELETE CASCADE, text);
CREATE TABLE IF NOT EXISTS code (file INTEGER PRIMARY KEY REFERENCES files ON DELETE CASCADE, data);
CREATE TABLE IF NOT EXISTS symbols (
    file INT REFERENCES files ON DELETE CASCADE, name TEXT COLLATE NOCASE, kind TEXT, line INT,
    last_line INT, within TEXT, signature TEXT);
CREATE TABLE IF NOT EXISTS names (
    file INT REFERENCES files ON DELETE CASCADE, name TEXT, leaf TEXT);
CREATE TABLE IF NOT EXISTS imports (
    file INT REFERENCES files ON DELETE CASCADE, text TEXT, wanted TEXT, leaf TEXT);
"""
_INDEXED_COLUMNS = {
    "symbols": ("name", "file"),
    "names": ("leaf", "file"),
    "imports": ("leaf", "file"),
}
_WAIT_SECONDS = 30


def leaf_of(name: str) -> str:
    return name.rpartition("/")[2]


class IndexStore:
    """The SQLite tables of the index. It has no WAL, which fails on a network file system."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._db = db = open_database(path, _WAIT_SECONDS, shared=True)
        try:
            db.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF")
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) == 0:
                indexes = ((t, c) for t, columns in _INDEXED_COLUMNS.items() for c in columns)
                made = (f"CREATE INDEX IF NOT EXISTS {t}_{c} ON {t} ({c});" for t, c in indexes)
                versioned = f"PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
                db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} {''.join(made)} {versioned}")
            elif version != FORMAT_VERSION:
                raise sqlite3.DatabaseError("it is of another version")
        except sqlite3.Error:
            db.close()
            raise

    def rows(self, query: str, *values: object) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def remove(self, paths: Iterable[str]) -> None:
        with self._db as db:
            db.executemany("DELETE FROM files WHERE path = ?", ((path,) for path in paths))

    def put(self, files: Sequence[tuple[str, str, ScannedFile]]) -> None:
        """Replace files, each given by its path, its stamp and what was found in it."""
        with self._db as db:
            for path, stamp, found in files:
                facts = found.language, found.lines, found.role, found.fault, found.is_skipped
                db.execute("DELETE FROM files WHERE path = ?", (path,))
                file = db.execute(
                    "INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", (path, stamp, *facts)
                ).lastrowid
                db.execute("INSERT INTO words VALUES (?, ?)", (file, f" {found.words} "))
                db.execute("INSERT INTO code VALUES (?, ?)", (file, found.code))
                symbols = ((file, *astuple(symbol)) for symbol in found.symbols)
                db.executemany("INSERT INTO symbols VALUES (?, ?, ?, ?, ?, ?, ?)", symbols)
                names = ((file, name, leaf_of(name)) for name in found.names)
                db.executemany("INSERT INTO names VALUES (?, ?, ?)", names)
                imports = (
                    (file, each.text, "\n".join(each.wanted), leaf)
                    for each in found.imports
                    for leaf in set(map(leaf_of, each.wanted)) or [""]
                )
                db.executemany("INSERT INTO imports VALUES (?, ?, ?, ?)", imports)

    def close(self) -> None:
        self._db.close()
