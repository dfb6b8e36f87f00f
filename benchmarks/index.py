"""Measure the code index on source trees, and compare its definitions with Universal Ctags'.

python benchmarks/index.py TREE...
"""

import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
from run import QUIRE, home_for

from quire.project.index.building import current_index
from quire.project.index.lookups import IndexQueries, summarize_index
from quire.project.index.store import IndexStore
from quire.workspace.processes import Processes

LOOKUPS = 100
_C = "macro enumerator function enum struct typedef union variable class namespace"
KINDS = {
    "C": _C,
    "C++": _C,
    "CUDA": _C,
    "Shell": "function",
    "Python": "class function member variable",
    "Fortran": "blockData entry function interface module program subroutine type submodule",
    "Julia": "constant function macro module struct type",
    "Rust": "module struct interface function enum typedef variable macro enumerator method",
    "Go": "func const type var struct interface talias methodSpec",
    "Java": "annotation class enumConstant enum interface method",
    "JavaScript": "function class method generator getter setter",
    "TypeScript": "function class interface enum enumerator method namespace alias generator",
}
"""The kinds of tag that are compared."""


def build(root: Path, environment: dict[str, str]) -> tuple[float, float]:
    """Return the seconds that `quire context index` takes, and the peak of all its processes."""
    started, peak = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    run = psutil.Popen([QUIRE, "context", "index"], cwd=root, env=environment, **quiet)
    while run.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (run, *run.children())))
        time.sleep(0.1)
    if run.returncode:
        raise SystemExit(f"{root} was not indexed, so nothing was measured.")
    return time.perf_counter() - started, peak / 2**20


async def recheck(place: Path, root: Path) -> float:
    started = time.perf_counter()
    async with current_index(place, root, runner := Processes(root), bool):
        seconds = time.perf_counter() - started
    await runner.aclose()
    return seconds


def spread(times: list[float]) -> str:
    figures = statistics.median(times), sorted(times)[len(times) * 95 // 100], max(times)
    return "median {:.1f}, 95th percentile {:.1f}, worst {:.1f} ms".format(*figures)


def lookups(store: IndexStore, root: Path) -> Iterator[str]:
    chosen, asked = random.Random(1), IndexQueries(store, root, lambda _: False)
    names = [n for (n,) in store.rows("SELECT name FROM symbols WHERE kind = 'func'")]
    paths = [p for (p,) in store.rows("SELECT path FROM files WHERE lines > 0")]
    of_names = [(mode, mode, names) for mode in ("symbol", "references")]
    of_paths = [(mode, mode, paths) for mode in ("outline", "deps", "dependents")]
    texts = store.rows("SELECT text FROM words")
    common = Counter(word for (text,) in texts for word in text.split()).most_common(LOOKUPS // 2)
    batches = [(*each, chosen.choices(pool, k=LOOKUPS)) for *each, pool in (*of_names, *of_paths)]
    spellings = [each for word, _ in common for each in (word, word.swapcase())]
    for label, mode, queries in (*batches, ("common words", "references", spellings)):
        times, cpu_times = [], []
        for query in queries:
            started, cpu_started = time.perf_counter(), time.process_time()
            list(islice(getattr(asked, mode)(query), 51))
            times.append(1000 * (time.perf_counter() - started))
            cpu_times.append(1000 * (time.process_time() - cpu_started))
        yield f"  {label:<12} {spread(times)}; CPU {spread(cpu_times)}"
    outlines = sum(len("\n".join(asked.outline(path))) for path in paths[::10])
    whole = sum((root / path).stat().st_size for path in paths[::10])
    yield f"  outlines are {outlines / whole:.1%} of the text"


def tags(root: Path, language: str, paths: list[str]) -> Iterator[dict[str, Any]]:
    parser = {"CUDA": "C++", "Shell": "Sh"}.get(language, language)
    options = ["-f-", "--output-format=json", "--fields=+nK", f"--language-force={parser}", "-L-"]
    done = subprocess.run(
        ["ctags", *options],
        input="\n".join(paths).encode(),
        cwd=root,
        capture_output=True,
        check=True,
    )
    for line in done.stdout.decode(errors="replace").split("\n")[:-1]:
        tag = json.loads(line)
        is_named = not re.match(r"__anon|[Aa]nonymous", tag["name"])
        if tag.get("kind") in KINDS[language].split() and is_named:
            yield tag


def is_meant(language: str, tag: dict[str, Any]) -> bool:
    """Leave out what is local to a function, and object literals, which Ctags calls classes."""
    if (language, tag["kind"]) == ("JavaScript", "class"):
        return bool(re.search(r"\b(class|function)\b", str(tag.get("pattern"))))
    return tag.get("scopeKind") != "function" or tag["kind"] in ("function", "class")


def compare(store: IndexStore, root: Path, counts: defaultdict[str, Counter[str]]) -> None:
    """A tag is found if the index has its name in that file, within three lines."""
    ours = defaultdict(list)
    for path, name, line in store.rows(
        "SELECT path, name, line FROM symbols JOIN files ON id = file"
    ):
        ours[path, name.lower().replace(" ", "")].append(line)
    for language in KINDS:
        asked = "SELECT path FROM files WHERE language = ? AND NOT is_skipped"
        for tag in tags(root, language, [path for (path,) in store.rows(asked, language)]):
            name = tag["name"].lower().replace(" ", "").rpartition(".")[2]
            is_found = any(
                abs(line - tag["line"]) <= 3 for line in ours.get((tag["path"], name), ())
            )
            for group in ("all", *["meant"] * is_meant(language, tag)):
                counts[language].update({group: 1, f"{group} found": is_found})


def main() -> None:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for root in (Path(name).resolve() for name in sys.argv[1:]):
        with home_for("http://127.0.0.1:9") as environment:
            seconds, megabytes = build(root, environment)
            (place,) = Path(environment["QUIRE_HOME"], "cache/index").iterdir()
            with closing(IndexStore(place)) as store:
                found, again = summarize_index(store), asyncio.run(recheck(place, root))
                print(f"{root.name}: {found.files:,} files, {found.lines:,} lines")
                print(f"  {len(found.unparsed):,} not read or read in part")
                print(f"  {seconds:.1f} s, {megabytes:.0f} MB; unchanged {again:.2f} s")
                print("\n".join(lookups(store, root)), flush=True)
                compare(store, root, counts)
    for language, own in counts.items():
        shares = (
            f"{own[f'{g} found'] / max(1, own[g]):.1%} of {own[g]:,} {g}" for g in ("meant", "all")
        )
        print(f"{language:<11}", "; ".join(shares))


if __name__ == "__main__":
    main()
