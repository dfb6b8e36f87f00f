"""`quire prune`."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import click

from quire.admin.disk_usage import FileCensus, StorageUsage, UndoUsage, measure_storage
from quire.admin.freeing import (
    LOSSES,
    PruneChoice,
    PruneKind,
    PrunePlan,
    Removal,
    carry_out,
    count_before,
)
from quire.cli.environment import env
from quire.cli.output import has_terminal, json_option, local_time, show, show_json
from quire.core.errors import QuireError, UsageError
from quire.core.text import format_count, format_size, format_table, one_line
from quire.workspace.undo.store import open_store

_UNIT_SECONDS = {"h": 3600, "d": 86400, "": 86400, "w": 7 * 86400}
_LARGEST_TURNS = 5
_OF_A_PROJECT: set[PruneKind] = {"undo", "builds", "sessions"}
_MOVED = "A project that seems gone may have been moved, or be on a disk that is not mounted here."


@click.command()
@click.argument("turns", metavar="[TURN]...", nargs=-1)
@click.option("--undo", is_flag=True, help="Turns, with the files that they saved.")
@click.option("--builds", is_flag=True, help="The compiler's output that turns saved.")
@click.option("--sessions", is_flag=True, help="Sessions, with their images and long results.")
@click.option("--caches", "--cache", is_flag=True, help="Build caches, code indexes and probes.")
@click.option("--models", is_flag=True, help="Embedded models.")
@click.option("--evals", is_flag=True, help="The results of evals.")
@click.option("--set-aside", is_flag=True, help="Files set aside by a rollback or a merge.")
@click.option("--all", "everything", is_flag=True, help="All of these.")
@click.option(
    "--older-than",
    metavar="AGE",
    help="Only what was last written this long ago, such as 12h, 30d or 2w. Alone, it means turns.",
)
@click.option("--all-projects", is_flag=True, help="Turns and sessions of other projects too.")
@click.option("--gone", is_flag=True, help="Only of projects that are gone. Alone, it means turns.")
@click.option("-i", "--pick", is_flag=True, help="Choose from a numbered list.")
@click.option("-n", "--dry-run", is_flag=True, help="List it, and remove nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Needed without a terminal.")
@json_option
def prune(pick: bool, dry_run: bool, yes: bool, as_json: bool, **flags: Any) -> None:
    """Show what Quire keeps on disk, or free what you choose.

    With no option it deletes nothing. It asks before it deletes what cannot be made again.
    Running turns, open sessions, receipts, keys, settings and your own files always stay.

    \b
    Examples:
      quire prune
      quire prune k3v9
      quire prune --undo --older-than 7d --all-projects
      quire prune --caches --builds --dry-run
    """
    choice = _read_choice(flags, pick)
    if pick and (as_json or not has_terminal()):
        raise UsageError("--pick needs a terminal, and does not go with --json.")
    if not (choice.kinds or choice.turns):
        usage = asyncio.run(_measure())
        return show_json(usage) if as_json else show("\n\n".join(_usage_sections(usage)))
    plan = asyncio.run(_plan(choice))
    removals = _pick(plan.removals) if pick and plan.removals else plan.removals
    losses = [text for kind, text in LOSSES.items() if any(e.kind == kind for e in removals)]
    losses += [_MOVED] * bool(choice.gone and removals)
    rows = {each.key: _removal_json(each) for each in removals}
    expected = FileCensus(path for each in removals for path in each.paths)
    if not as_json:
        _show_plan(list(rows.values()), expected, [*losses, *(f"Kept: {e}" for e in plan.kept)])
    freed = 0
    done = removals
    if removals and not dry_run:
        if losses and not yes:
            _require_confirmation(as_json)
        done, freed = asyncio.run(_free(choice, removals))
    if as_json:
        removed = [rows[each.key] for each in done]
        sizes = {"expected": expected.size, "freed": freed}
        about = {"losses": losses, "kept": plan.kept}
        return show_json({"dryRun": dry_run, "items": removed} | sizes | about)
    if len(done) < len(removals):
        show(f"Kept {format_count(len(removals) - len(done), 'item')} that came into use.")
    if removals:
        show(
            "This was a dry run. Nothing was removed."
            if dry_run
            else f"Freed {format_size(freed)}."
        )
    return None


def _read_choice(flags: dict[str, Any], pick: bool) -> PruneChoice:
    every: tuple[PruneKind, ...] = get_args(PruneKind)
    kinds = {kind for kind in every if flags["everything"] or flags[kind.replace("-", "_")]}
    turns = flags["turns"]
    age = flags["older_than"]
    if turns and (kinds - {"undo"} or age is not None):
        raise UsageError("Give the ids of turns, or kinds and an age, but not both.")
    if not (kinds or turns):
        if pick:
            kinds = set(every)
        elif age is not None or flags["gone"]:
            kinds = {"undo"}
        elif flags["all_projects"]:
            raise UsageError("Say what to free in all projects, as with --undo or --sessions.")
    if flags["gone"]:
        if kinds - _OF_A_PROJECT and not (flags["everything"] or pick):
            raise UsageError("--gone goes only with --undo, --builds and --sessions.")
        kinds &= _OF_A_PROJECT
    seconds = 0 if age is None else _parse_age(age)
    return PruneChoice(frozenset(kinds), turns, seconds, flags["all_projects"], flags["gone"])


def _parse_age(text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(h|d|w|hours?|days?|weeks?|)", text.lower()):
        return float(match[1]) * _UNIT_SECONDS[match[2][:1]]
    raise UsageError(f"`{text}` is not an age. Give hours, days or weeks, such as 12h, 30d or 2w.")


async def _measure() -> StorageUsage:
    async with open_store(env.paths, env.root) as store:
        return measure_storage(store)


async def _plan(choice: PruneChoice) -> PrunePlan:
    async with open_store(env.paths, env.root) as store:
        return PrunePlan(store, choice)


async def _free(choice: PruneChoice, removals: Sequence[Removal]) -> tuple[list[Removal], int]:
    async with open_store(env.paths, env.root) as store:
        census = count_before(removals)
        return await carry_out(store, choice, removals), census.freed()


def _require_confirmation(as_json: bool) -> None:
    if as_json or not has_terminal():
        raise UsageError("Nothing was removed, as there is no terminal to ask at. Add --yes.")
    if not click.confirm("Remove this for good?"):
        raise QuireError("Nothing was removed.")


def _pick(removals: list[Removal]) -> list[Removal]:
    rows = [[str(n), *_row(_removal_json(each))] for n, each in enumerate(removals, start=1)]
    show(format_table([["", "KIND", "NAME", "SIZE", "WHAT"], *rows]))
    answer = click.prompt("Which ones, such as 1 3-5", default="", show_default=False)
    chosen = set[int]()
    for word in answer.replace(",", " ").split():
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", word)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= first <= last <= len(removals):
            raise UsageError(f"`{word}` is not within 1-{len(removals)}. Nothing was removed.")
        chosen.update(range(first, last + 1))
    return [removals[number - 1] for number in sorted(chosen)]


def _removal_json(removal: Removal) -> dict[str, Any]:
    size = FileCensus(removal.paths).size
    return {"kind": removal.kind, "name": removal.name, "size": size, "what": removal.what}


def _row(item: dict[str, Any]) -> list[str]:
    return [item["kind"], item["name"], format_size(item["size"]), item["what"]]


def _show_plan(items: list[dict[str, Any]], census: FileCensus, notes: list[str]) -> None:
    if not items:
        return show("\n".join(["There is nothing of that to remove.", *notes]))
    total = f"That is {format_size(census.size)}."
    if census.shared_size:
        total += f" {format_size(census.shared_size)} more has other names, and stays on disk."
    table = format_table([["KIND", "NAME", "SIZE", "WHAT"], *map(_row, items)])
    return show("\n".join([table, total, *notes]))


def _usage_sections(usage: StorageUsage) -> Iterator[str]:
    own = usage.undo
    yield _section(
        f"Undo for {own.project}: {format_size(own.size)} in {own.store}",
        list(_undo_rows(own, usage.budget)),
    )
    if largest := sorted(own.turns, key=lambda turn: -turn.size)[:_LARGEST_TURNS]:
        yield _section(
            f"Its largest turns, of {len(own.turns)}",
            [
                [
                    format_size(t.size),
                    t.turn,
                    local_time(t.at),
                    "(running) " * t.running + one_line(t.task, 50),
                ]
                for t in largest
            ],
        )
    if usage.other_projects:
        rows = [row for each in usage.other_projects for row in _project_rows(each)]
        yield _section("Undo for other projects", rows)
    if usage.rest:
        rows = [[format_size(each.size), each.what, each.path] for each in usage.rest]
        yield _section("The rest, for all projects", rows)
    yield from (each.fault for each in (own, *usage.other_projects) if each.fault)
    yield (
        f"Quire keeps {format_size(usage.size)} in all. Nothing was removed.\n"
        "To free room: quire prune TURN, --older-than 7d, --gone, --caches or --pick. "
        "--help has more."
    )


def _undo_rows(undo: UndoUsage, budget: int) -> Iterator[list[str]]:
    allowed = f"undo.maxBytes allows {format_size(budget)}"
    yield [format_size(undo.copies), "copies of changed files", allowed]
    shared = f"; {format_size(undo.shared)} more has other names" if undo.shared else ""
    yield [format_size(undo.deleted), "deleted files, held by links", f"outside the budget{shared}"]
    yield [format_size(undo.builds), "build output", "a build makes it again"]
    yield [format_size(undo.trees), "trees and logs", ""]
    for folder in undo.elsewhere:
        yield [format_size(folder.size), "of that, on another file system", folder.path]


def _project_rows(undo: UndoUsage) -> Iterator[list[str]]:
    state = {True: "exists", False: "gone", None: "unknown"}[undo.exists]
    turns = format_count(len(undo.turns), "turn")
    yield [format_size(undo.size), turns, state, undo.project or undo.store]
    for folder in undo.elsewhere:
        yield ["", "", "", f"of that, {format_size(folder.size)} in {folder.path}"]


def _section(title: str, rows: list[list[str]]) -> str:
    return f"{title}\n" + format_table([["", *row] for row in rows])
