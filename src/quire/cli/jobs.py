"""`quire jobs`."""

from typing import TYPE_CHECKING

import click

from quire.cli.environment import env
from quire.cli.output import json_option, local_time, show, show_error, show_json, show_table
from quire.core.text import MB, one_line

if TYPE_CHECKING:
    from quire.core.process import Runner
    from quire.dispatch.batch_jobs.overview import JobOverview, JobRow

_job_argument = click.argument("job")


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def jobs(ctx: click.Context, as_json: bool) -> None:
    """List the batch jobs of all sessions and projects, or act on one.

    A JOB is its id, its number in the scheduler, or its name in a session, such as j1.

    \b
    Examples:
      quire jobs
      quire jobs log 4711
    """
    if ctx.invoked_subcommand:
        return
    rows = env.run_with_processes(lambda runner: _overview(runner).rows())
    if as_json:
        show_json({"jobs": rows})
    else:
        heading = ["JOB", "NODE", "NUMBER", "STATE", "SUBMITTED", "SESSION", "PROJECT", "COMMAND"]
        show_table(heading, map(_cells, rows), empty="There are no batch jobs.")


@jobs.command()
@_job_argument
@click.option(
    "-n", "--lines", type=click.IntRange(1), default=100, help="How many; 100 if not given."
)
def log(job: str, lines: int) -> None:
    """Show the end of a job's output.

    \b
    Example:
      quire jobs log j1 --lines 20
    """
    from quire.workspace.capture import decode_output

    most = max(MB, 1_000 * lines)
    output = env.run_with_processes(lambda runner: _overview(runner).log(job, most))
    if text := decode_output(output).rstrip("\n"):
        show("\n".join(text.split("\n")[-lines:]))
    else:
        show_error("The job has printed nothing.")


@jobs.command()
@_job_argument
def cancel(job: str) -> None:
    """Cancel a job, whether it waits or runs.

    \b
    Example:
      quire jobs cancel 4711
    """
    show(env.run_with_processes(lambda runner: _overview(runner).cancel(job)))


@jobs.command()
@_job_argument
def fetch(job: str) -> None:
    """Bring a finished job's changes and outputs into its project. `quire undo` takes them back.

    \b
    Example:
      quire jobs fetch j1
    """
    show(env.run_with_processes(lambda runner: _overview(runner).fetch(job)))


@jobs.command()
@_job_argument
@click.option("--force", is_flag=True, help="Forget it even if its node does not answer.")
def drop(job: str, force: bool) -> None:
    """Forget a finished job, with its log and any results that were not fetched.

    \b
    Example:
      quire jobs drop j1
    """
    show(env.run_with_processes(lambda runner: _overview(runner).drop(job, force=force)))


def _overview(runner: "Runner") -> "JobOverview":
    from quire.dispatch.batch_jobs.overview import JobOverview

    return JobOverview(env.paths, env.root, runner, show_error)


def _cells(row: "JobRow") -> list[str]:
    return [
        row.id,
        row.node,
        row.number or "",
        one_line(row.state, 60) + ("; to fetch" if row.has_results else ""),
        local_time(row.submitted_at) if row.submitted_at else "",
        f"{row.session} {row.id_in_session}" if row.session else "",
        row.project or "",
        one_line(row.command or f"({row.note})", 60),
    ]
