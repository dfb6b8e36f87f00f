"""`quire eval`."""

import shlex
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import click

from quire.cli.completion import complete_target
from quire.cli.environment import env
from quire.cli.options import EXISTING_FILE
from quire.cli.output import json_option, show, show_error, show_json
from quire.core.errors import UsageError, describe_error

_FORMATS = ("text", "json", "md", "junit", "swe-jsonl")
_suite_option = click.option(
    "--suite", "name", metavar="FILE", help="By default, the starter suite."
)
_jobs_option = click.option(
    "--jobs", "-j", type=click.IntRange(1, 256), metavar="N", help="Runs at a time."
)


@click.group("eval")
def eval_() -> None:
    """Measure a model, or a change to Quire, on a suite of tasks.

    An eval is named by its file, by the start or the end of its id, or as `last`.

    \b
    Example:
      quire eval run --target lab
    """


@eval_.command()
@click.option("--check", metavar="COMMAND", help="Runs the tests. By default, the project's own.")
@click.option(
    "--tests", multiple=True, metavar="PATTERN", help="More tests or test data. Repeat it for more."
)
@click.option(
    "--out",
    required=True,
    metavar="SUITE",
    type=click.Path(dir_okay=False, resolve_path=True, path_type=Path),
    help="The suite's file.",
)
@click.option(
    "--limit", type=click.IntRange(1, 500), default=20, metavar="N", help="Tasks to find: 20."
)
@click.option(
    "--repeat",
    "repeats",
    type=click.IntRange(min=2),
    default=3,
    metavar="N",
    help="Rounds of checks that must agree: 3.",
)
@click.option(
    "--timeout",
    "seconds",
    type=click.IntRange(1, 86_400),
    default=600,
    metavar="SECONDS",
    help="For each check, and later for the agent: 600.",
)
@click.option("--resume", is_flag=True, help="Go on, and add to the suite.")
def mine(check: str | None, out: Path, **flags: Any) -> None:
    """Make a suite from the past commits whose tests fail before them and pass after.

    The repository is only read. The status is 1 if no task was found.

    \b
    Example:
      quire eval mine --check "make test" --out ~/suites/mesh.yaml
    """
    from quire.cli.eval_mine import mine_suite

    if check is not None and not check.strip():
        raise UsageError("--check is empty. Give the command that runs the tests.")
    _require_writable(out.parent)
    mine_suite(out, check, **flags)


@eval_.command()
@_suite_option
@click.option("--solutions", is_flag=True, help="See each check fail, and pass after `solution`.")
@_jobs_option
def validate(name: str | None, solutions: bool, jobs: int | None) -> None:
    """Check a suite's file. Nothing is run without --solutions, and no model with it.

    \b
    Example:
      quire eval validate --suite mesh.yaml --solutions
    """
    from quire.evals.suite import read_suite

    suite = read_suite(name or "starter")
    if solutions:
        from quire.cli.eval_run import run_suite
        from quire.evals.planning import eval_environment, solution_faults, solution_trials

        results = run_suite(solution_trials(suite), eval_environment(suite), jobs).results
        if faults := solution_faults(results):
            show("\n".join(faults))
            env.exit(1)
    show(f"valid suite: {suite.id}")


@eval_.command()
@_suite_option
@click.option("--task-file", type=EXISTING_FILE, help="Tasks of version 1, in place of a suite.")
@click.option(
    "--target",
    metavar="ID",
    multiple=True,
    shell_complete=complete_target,
    help="In place of the matrix. Repeat it for several.",
)
@click.option(
    "--model", metavar="NAME", multiple=True, help="In place of each target's. It can be repeated."
)
@click.option("--repeat", type=click.IntRange(min=1), metavar="N", help="In place of the suite's.")
@click.option("--only", multiple=True, metavar="ID|TAG", help="Run just these tasks.")
@_jobs_option
@click.option("--resume", is_flag=True, help="Go on with the run that was interrupted.")
@click.option("--out", metavar="PATH", help="A .json file or a folder, for a copy of the result.")
@click.option("--entry", "--clio-coder-entry", "entry", metavar="COMMAND", help="Another Quire.")
def run(name: str | None, task_file: Path | None, **flags: Any) -> None:
    """Run a suite. The status is 1 if a run or a threshold failed, and 2 if nothing could run.

    \b
    Examples:
      quire eval run --target lab
      quire eval run --suite mesh.yaml --repeat 5 --out results/
    """
    from quire.cli.eval_run import run_suite
    from quire.core.records import to_json
    from quire.evals import planning, suite
    from quire.evals.reports import REPORT_FORMATS

    if name and task_file:
        raise UsageError("Give --suite or --task-file, not both.")
    full_suite = (
        suite.read_task_file(task_file) if task_file else suite.read_suite(name or "starter")
    )
    environment = planning.eval_environment(full_suite, _parse_entry(flags["entry"] or ""))
    chosen = planning.select_tasks(full_suite, flags["only"], flags["repeat"])
    chosen = planning.resolve_targets(chosen, environment.settings, flags["target"], flags["model"])
    out = flags["out"] and _require_writable(Path(flags["out"]))
    artifact = run_suite(chosen, environment, flags["jobs"], resume=flags["resume"])
    show(REPORT_FORMATS["text"](artifact))
    if out:
        (out / f"{artifact.eval_id}.json" if out.is_dir() else out).write_bytes(to_json(artifact))
    env.exit(bool(artifact.summary.failed or artifact.breaches))


@eval_.command()
@click.argument("name", metavar="[EVAL]", default="last")
@click.option("--format", "form", type=click.Choice(_FORMATS, case_sensitive=False), default="text")
def report(name: str, form: str) -> None:
    """Print the result of an eval, by default the last.

    \b
    Example:
      quire eval report --format junit > results.xml
    """
    from quire.evals.artifact import read_artifact
    from quire.evals.reports import REPORT_FORMATS

    artifact = read_artifact(env.paths, name)
    if form == "swe-jsonl" and len({r.task_id for r in artifact.results}) < len(artifact.results):
        show_error("SWE-bench keeps one row for each task. Run with one target and --repeat 1.")
    show(REPORT_FORMATS[form](artifact))


@eval_.command()
@click.argument("baseline")
@click.argument("candidate")
@json_option
def compare(baseline: str, candidate: str, as_json: bool) -> None:
    """Show how two evals differ, how sure that is, and what changed between them.

    \b
    Example:
      quire eval compare results/main.json last
    """
    from quire.evals import artifact, comparing, reports

    sides = (artifact.read_artifact(env.paths, n) for n in (baseline, candidate))
    found = comparing.compare(*sides)
    return show_json(found) if as_json else show(reports.comparison_text(found))


@eval_.command()
@click.argument("candidate")
@click.option("--baseline", required=True, metavar="EVAL")
@click.option(
    "--thresholds", type=EXISTING_FILE, help="Conditions under `fail`, or a suite that has some."
)
def gate(candidate: str, baseline: str, thresholds: Path | None) -> None:
    """Exit with 1 if an eval is worse than its baseline, or fails a threshold.

    \b
    Example:
      quire eval gate last --baseline results/main.json
    """
    from quire.evals import artifact, comparing, reports, suite

    limits = suite.read_thresholds(thresholds).fail if thresholds else []
    old, new = (artifact.read_artifact(env.paths, n) for n in (baseline, candidate))
    found = comparing.compare(old, new)
    breaches = dict.fromkeys([*new.breaches, *artifact.threshold_breaches(new.results, limits)])
    faults = [*found.regressions, *(f"Threshold failed: {each}." for each in breaches)]
    verdict = f"gate: {'fail' if faults else 'pass'}"
    show("\n".join([reports.comparison_text(found), *faults, verdict]))
    env.exit(bool(faults))


def _parse_entry(command: str) -> list[str]:
    """Split `--entry` into words, with absolute paths since the runs are in other folders."""
    try:
        words = [command] if Path(command).is_file() else shlex.split(command)
    except ValueError as error:
        raise UsageError(f"--entry is not a command: {error}.") from None
    return [str(Path(w).absolute()) if "/" in w and Path(w).exists() else w for w in words]


def _require_writable(out: Path) -> Path:
    """Return `out` once it is known to be writable, so that hours of work are not lost."""
    folder = out.parent if out.suffix.lower() == ".json" else out
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"--out cannot be written: {describe_error(error)}.") from None
    return out
