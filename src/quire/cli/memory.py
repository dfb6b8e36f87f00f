"""`quire memory`."""

import click

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_json, show_table
from quire.core.text import format_count
from quire.memory.lessons import edit_lessons, read_lessons, select_lessons


@click.group()
def memory() -> None:
    """Keep lessons from earlier runs. The model gets only those that you approve.

    \b
    Example:
      quire memory propose --from-evidence k3v9 --lesson "Load the hdf5 module before CMake"
    """


@memory.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the lessons, and mark those that a session here would be given.

    \b
    Example:
      quire memory list
    """
    lessons = read_lessons(env.paths)
    used = [each.id for each in select_lessons(env.paths, lessons, env.root)]
    if as_json:
        return show_json({"lessons": lessons, "inUse": used})
    rows = [
        [
            each.id,
            "in use" if each.id in used else each.state + (", stale" if each.is_stale else ""),
            each.project if each.scope == "repo" else each.scope,
            " ".join(each.evidence_refs),
            each.lesson,
        ]
        for each in lessons
    ]
    heading = ["ID", "STATE", "SCOPE", "EVIDENCE", "LESSON"]
    return show_table(heading, rows, empty="There are no lessons. See `quire memory -h`.")


@memory.command()
@click.option("--from-evidence", "evidence", metavar="ID", required=True, help="A run or a bundle.")
@click.option("--lesson", "text", help="By default, it is drawn from what went wrong.")
@click.option(
    "--global", "is_global", is_flag=True, help="For every project, and not only that one."
)
def propose(evidence: str, text: str | None, is_global: bool) -> None:
    """Propose a lesson from a run's signed receipt.

    \b
    Example:
      quire memory propose --from-evidence k3v9
    """
    from quire.memory import lesson_review as lessons

    made = lessons.propose_lesson(env.paths, evidence, text, is_global=is_global)
    advice = "" if made.approved else f"\nTo use it: quire memory approve {made.id}"
    show(f"{made.id} ({made.state}): {made.lesson}{advice}")


@memory.command()
@click.argument("name", metavar="ID")
def approve(name: str) -> None:
    """Have new sessions use a lesson, for the next 180 days.

    \b
    Example:
      quire memory approve 7hq2
    """
    _decide(name, approved=True)


@memory.command()
@click.argument("name", metavar="ID")
def reject(name: str) -> None:
    """Have no session use a lesson.

    \b
    Example:
      quire memory reject 7hq2
    """
    _decide(name, approved=False)


@memory.command()
@click.option("--stale", is_flag=True, hidden=True, expose_value=False)
def prune() -> None:
    """Remove lessons that went unapproved for 30 days, or were last approved 180 days ago.

    \b
    Example:
      quire memory prune
    """
    with edit_lessons(env.paths) as lessons:
        count = len(lessons)
        lessons[:] = (each for each in lessons if not each.is_stale)
    show(f"Removed {format_count(count - len(lessons), 'lesson')}.")


def _decide(name: str, *, approved: bool) -> None:
    from quire.memory.lesson_review import review_lesson

    lesson = review_lesson(env.paths, name, approved=approved)
    show(f"{lesson.id} is {lesson.state}: {lesson.lesson}")
