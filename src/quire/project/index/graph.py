"""Which files import which. An import is resolved by its name, as no build is consulted."""

from functools import cache
from os.path import commonprefix

from quire.project.index.store import IndexStore, leaf_of


class ImportGraph:
    def __init__(self, store: IndexStore) -> None:
        self._store, self._named = store, cache(self._with_leaf)

    def dependencies(self, path: str) -> tuple[list[str], list[str]]:
        """Return the project's files that one imports, and the names of the rest."""
        query = "SELECT DISTINCT text, wanted FROM imports JOIN files ON id = file WHERE path = ?"
        own, others = dict[str, None](), dict[str, None]()
        for text, wanted in self._store.rows(query, path):
            found = self._resolved(path, wanted)
            own |= dict.fromkeys(found)
            if text and not found:
                others[text] = None
        return sorted(own.keys() - {path}), sorted(others)

    def dependents(self, path: str) -> list[str]:
        query = """SELECT DISTINCT path, wanted FROM imports JOIN files ON id = file WHERE leaf IN
            (SELECT leaf FROM names JOIN files ON id = file WHERE path = ?)"""
        rows = self._store.rows(query, path)
        return sorted({who for who, wanted in rows if path in self._resolved(who, wanted)} - {path})

    def _resolved(self, importer: str, wanted: str) -> list[str]:
        """Of several files of one name, the nearest is meant. A Go package is all of its files."""
        for name in filter(None, wanted.split("\n")):
            fitting = [
                p for full, p in self._named(leaf_of(name)) if self._fits(name, full, importer)
            ]
            if len(fitting) > 1 and not importer.endswith(".go"):
                return [
                    max(fitting, key=lambda p: (commonprefix([p, importer]).count("/"), -len(p)))
                ]
            if fitting:
                return fitting
        return []

    def _fits(self, name: str, full: str, importer: str) -> bool:
        if name[0] == "/" or not full.endswith(f"/{name}"):
            return name == full
        # In Python, `import json` cannot mean a json.py within a package.
        package = f"{full.removesuffix(name)}__init__"
        return not (importer.endswith(".py") and package in dict(self._named("__init__")))

    def _with_leaf(self, leaf: str) -> list[tuple[str, str]]:
        return self._store.rows(
            "SELECT name, path FROM names JOIN files ON id = file WHERE leaf = ?", leaf
        )
