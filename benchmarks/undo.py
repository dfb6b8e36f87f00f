"""Measure what saving for undo costs: for a command, for a build, and for a deletion.

Given the folders of CMake projects, it measures only the builds of their copies.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from run import ROUNDS, Run, empty_project, measure, report

COMMANDS = 30
BUILDS = 15
UNITS = 20
DELETED = 2_000
OUTPUT = "build-timed"  # some projects keep sources in `build`
BUILD = f"""rm -rf {OUTPUT} && cmake -S . -B {OUTPUT} -DCMAKE_BUILD_TYPE=Release &&
    cmake --build {OUTPUT} -j 2 && touch {OUTPUT}/done"""


def commit(project: Path) -> None:
    time.sleep(1)  # git reads a file again for as long as it is new
    for words in ("init", "add .", "-c user.name=B -c user.email=b@b.invalid commit -m B"):
        quiet = ["git", "-c", "gc.auto=0", *words.split()]
        subprocess.run(quiet, cwd=project, check=True, capture_output=True)


def command_costs(project: Path, files: int) -> None:
    """Time commands that each write a file, beside 200 MB of data that git does not track."""
    for n in range(files):
        path = project / f"part{n // 5_000}/unit{n // 100}/m{n}.c"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"double value_{n} = {n};\n")
    commit(project)
    (project / "runs").mkdir()
    for n in range(20):
        (project / f"runs/{n}.h5").write_bytes(os.urandom(10 << 20))
    os.sync()
    time.sleep(2)
    calls = [("bash", {"command": f"echo {n} > note.txt; echo {n}"}) for n in range(COMMANDS)]
    runs = [measure(project, calls) for _ in range(ROUNDS)]
    report(f"The first command in {files:,} files, ms", runs, lambda run: run.overheads_ms()[0])
    report("  each later one, ms", runs, lambda run: statistics.median(run.overheads_ms()[1:]), 1)
    report("  the last answer to the exit, ms", runs, lambda r: 1000 * (r.ended - r.answered[-1]))


def generated_build_cost(project: Path) -> None:
    for n in range(UNITS):
        (project / f"u{n}.cpp").write_text(
            "#include <algorithm>\n#include <vector>\n"
            f"void sort{n}(std::vector<double>& v) {{ std::sort(v.begin(), v.end()); }}\n"
        )
        (project / f"f{n}.f90").write_text(
            f"module f{n}\ncontains\nsubroutine scale(v)\nreal :: v(:)\nv = {n} * v\nend\nend\n"
        )
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(b CXX Fortran)\n"
        "file(GLOB all *.cpp *.f90)\nadd_library(b ${all})\n"
    )
    build_cost(project, f"{2 * UNITS} tiny files")


def build_cost(project: Path, name: str) -> None:
    """Compare a whole CMake build under Quire with the same build in bubblewrap alone."""
    (project / ".gitignore").write_text(f"{OUTPUT}/\n")
    commit(project)
    binds = ["--ro-bind", "/", "/", "--bind", "/tmp", "/tmp", "--bind", project, project]
    sandbox = ["bwrap", "--unshare-all", *binds, "--dev", "/dev", "--proc", "/proc"]
    plainly = {"cwd": project, "env": {"PATH": os.environ["PATH"]}, "capture_output": True}
    pairs = []
    for _ in range(BUILDS):
        started = time.perf_counter()
        subprocess.run([*sandbox, "bash", "-c", BUILD], check=True, **plainly)
        plain = 1000 * (time.perf_counter() - started)
        (project / OUTPUT / "done").unlink()
        pairs.append((plain, second_command(project, BUILD).overheads_ms()[1]))
        if not (project / OUTPUT / "done").exists():
            sys.exit("The build did not run, so nothing was measured.")
    plain = statistics.median(plain for plain, _ in pairs)
    print(f"{f'A CMake build of {name} with no saving, ms':<52}{plain:8.0f}")
    ratios = sorted(saved / plain for plain, saved in pairs)
    spread = f"({ratios[0]:.3f} to {ratios[-1]:.3f})"
    print(f"{'  with saving, as a ratio':<52}{statistics.median(ratios):8.3f}  {spread}")


def deletion_cost(project: Path) -> None:
    runs = []
    for _ in range(3):
        (project / "results").mkdir()
        for n in range(DELETED):
            (project / f"results/{n}.dat").write_text("1.0\n")
        os.sync()
        runs.append(second_command(project, "rm -r results"))
    report(
        f"Deleting {DELETED:,} files, ms for each", runs, lambda r: r.overheads_ms()[1] / DELETED, 2
    )


def second_command(project: Path, command: str) -> Run:
    """Run a command from a script, after another that has set up the sandbox."""
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(command)
        script.flush()
        return measure(project, [("bash", {"command": c}) for c in ("true", f"bash {script.name}")])


def main() -> None:
    for source in map(Path, sys.argv[1:]):
        with empty_project() as project:
            without_git = shutil.ignore_patterns(".git")
            shutil.copytree(source, project, ignore=without_git, dirs_exist_ok=True)
            build_cost(project, source.name)
    if sys.argv[1:]:
        return
    for files in (100, 100_000):
        with empty_project() as project:
            command_costs(project, files)
    for cost in (generated_build_cost, deletion_cost):
        with empty_project() as project:
            cost(project)


if __name__ == "__main__":
    main()
