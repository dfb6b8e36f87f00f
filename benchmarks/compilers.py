"""Count what the check after an edit finds, and its false alarms, in a repository's history.

    python benchmarks/compilers.py REPOSITORY SUFFIX... [--edits 20] [--flags=-DX=1]

Each sampled change to a file is replayed in a clone at its commit. Then a bracket is dropped from
that file, and a name misspelt. Alarms on real changes are printed, since a few may be true.
"""

import argparse
import asyncio
import json
import keyword
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from quire.agent.sandboxing import confined_runner, open_sandbox
from quire.core.process import Runner
from quire.project.compilers import compiler
from quire.project.syntax import new_errors, new_syntax_errors
from quire.settings.schema import SandboxSettings
from quire.workspace.processes import Processes

CALL = re.compile(r"""(?m)^[ \t]+\w[^\n!#"'/]*\w ?\(([a-z_]\w+)[,)][^\n!#"'/]*?(?<=\));?$""")


def git(folder: Path, *args: str) -> str:
    done = subprocess.run(["git", "-C", folder, *args], capture_output=True, check=True)
    return done.stdout.decode(errors="replace").replace("\r\n", "\n")


def changes(clone: Path, suffixes: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each commit with each file that it modified."""
    options = ("--no-merges", "--no-renames", "--diff-filter=M", "--name-only", "--format=%x00%H")
    for entry in git(clone, "log", *options).split("\0")[1:]:
        commit, *names = entry.split("\n")
        yield from ((commit, name) for name in names if Path(name).suffix in suffixes)


def spoilt(text: str, draw: random.Random) -> dict[str, str]:
    """Return the text with each kind of mistake, made in a line that ends in a call."""
    if not (calls := [each for each in CALL.finditer(text) if not keyword.iskeyword(each[1])]):
        return {}
    line = draw.choice(calls)
    bracket, name = text.rindex(")", 0, line.end()), line.end(1)
    return {
        "bracket": text[:bracket] + text[bracket + 1 :],
        "name": f"{text[: name - 1]}{'z' if text[name - 1] == 'q' else 'q'}{text[name:]}",
    }


def build(clone: Path, path: Path, flags: str) -> None:
    """Leave what a build would: Fortran modules and, if there are flags, a database."""
    (folder := clone / "build").mkdir(exist_ok=True)
    for source in sorted(clone.glob("src/*.[fF]90")) if path.parent.name != "src" else ():
        subprocess.run(["gfortran", "-fsyntax-only", source], cwd=folder, capture_output=True)
    if flags:
        entry = {"directory": str(clone), "command": f"cc {flags}"}
        entries = [entry | {"file": each.name} for each in clone.glob("*.c*")]
        (folder / "compile_commands.json").write_text(json.dumps(entries))


async def measure(clone: Path, runner: Runner, args: argparse.Namespace) -> None:
    async def runner_for(_: Sequence[str]) -> Runner:
        return runner

    draw, counts, seconds = random.Random(0), Counter[str](), []
    every = list(changes(clone, args.suffixes))
    for commit, name in draw.sample(every, min(args.edits, len(every))):
        git(clone, "clean", "-fdxq")
        git(clone, "checkout", "-fq", commit)
        build(clone, path := clone / name, args.flags)
        old, new = (git(clone, "show", f"{each}:{name}") for each in (f"{commit}^", commit))
        edits = {kind: (new, text) for kind, text in spoilt(new, draw).items()}
        for kind, (before, after) in {"real": (old, new), **edits}.items():
            path.write_text(after)
            started = time.monotonic()
            errors = await new_errors(clone, path, before, after, runner_for, lambda _: False)
            seconds.append(time.monotonic() - started)
            counts[kind] += 1
            counts[f"{kind}, reported"] += bool(errors)
            counts[f"{kind}, by the parser alone"] += bool(new_syntax_errors(path, before, after))
            if bool(errors) == (kind == "real"):
                print(kind, commit[:8], name, errors or "missed")
        counts["too slow"] += len(compiler._too_slow)
        compiler._too_slow.clear()
    print(*(f"{name}: {count}" for name, count in sorted(counts.items())), sep="\n")
    print(f"seconds: median {statistics.median(seconds):.2f}, most {max(seconds):.2f}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository")
    parser.add_argument("suffixes", nargs="+")
    parser.add_argument("--edits", type=int, default=20)
    parser.add_argument("--flags", default="")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder).resolve() / "project"
        git(Path(), "clone", "-q", args.repository, str(clone))
        processes = Processes(clone)
        sandbox = await open_sandbox(clone, SandboxSettings(), processes)
        try:
            await measure(clone, await confined_runner(sandbox, clone, write_roots=[]), args)
        finally:
            await sandbox.aclose()
            await processes.aclose()


if __name__ == "__main__":
    asyncio.run(main())
