"""`quire context init|refresh|reset|index|wiki`, and bare `quire context`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from quire.cli.environment import env
from quire.cli.options import combine_options
from quire.cli.output import agrees, json_option, show, show_json
from quire.core.errors import QuireError, UsageError
from quire.core.events import Listener
from quire.core.schema import checked
from quire.core.text import counted, listed, table
from quire.settings.paths import PROJECT_FOLDER

if TYPE_CHECKING:
    from quire.dispatch.dispatcher import Dispatcher
    from quire.dispatch.request import WorkerTask

_T = TypeVar("_T")
_MOST_UNPARSED = 20
_yes = click.option("-y", "--yes", is_flag=True, help="Ask nothing.")
_route_options = combine_options(
    click.option("--target", metavar="ID", help="The worker's target."),
    click.option("--model", metavar="NAME", help="The worker's model."),
    click.option("--thinking", metavar="LEVEL", help="The worker's thinking."),
)


def show_status() -> None:
    from quire.handbook.files import stack_for
    from quire.handbook.wiki import page_lines

    root = env.root
    rows = [
        ["handbook", f"{p.path} ({len(p.text):,} characters)"]
        for p in stack_for(env.paths.config, root)
    ]
    rows = rows or [["handbook", "none; `quire context init` drafts one"]]
    rules = [path.name for path in (root / PROJECT_FOLDER / "rules").rglob("*.md")]
    rows.append(["rules", listed(sorted(rules), 10) or "none"])
    place = env.paths.index_of(root)
    rows.append(
        ["index", str(place) if place.exists() else "none yet; it is built at its first use"]
    )
    rows.append(["wiki", counted(len(page_lines(root, "")), "page")])
    show(table(rows))


@click.command()
@click.option("--heuristic", is_flag=True, help="Ask no model.")
@click.option("--adopt", is_flag=True, help="Take in other agents' files, into AGENTS.md.")
@click.option("--global", "also_global", is_flag=True, help="Adopt those in your home folder too.")
@click.option(
    "--dry-run", "--preview", "preview", is_flag=True, help="Print it, and write nothing."
)
@click.option("--propose", is_flag=True, help="Write it under .quire/proposals.")
@click.option("--apply", is_flag=True, help="Add to the handbook that is there.")
@click.option("--rewrite", is_flag=True, help="Replace the handbook, keeping a copy.")
@_yes
@_route_options
@json_option
def init(**flags: Any) -> None:
    """Draft a handbook from the project's files. Your own text is changed only if you say so.

    \b
    Example:
      quire context init --heuristic --adopt
    """
    from quire.handbook.drafting import Adoption, drafted

    if sum(flags[name] for name in ("propose", "apply", "rewrite")) > 1:
        raise UsageError("Give only one of --propose, --apply and --rewrite.")
    adopt: Adoption = "global" if flags["also_global"] else "project" if flags["adopt"] else "none"
    route = None if flags["heuristic"] else _route(flags)
    draft = _with_dispatcher(
        lambda dispatcher: drafted(dispatcher, route, adopt, rewrite=flags["rewrite"])
    )
    path, did, note = draft.path, "written", ""
    is_allowed = flags["apply"] or flags["yes"] or not draft.before.strip()
    if flags["preview"] or draft.after == draft.before:
        did = "previewed" if flags["preview"] else "unchanged"
    elif not flags["propose"] and (is_allowed or agrees(draft.diff, "Change it so?")):
        if flags["rewrite"] and draft.before:
            note = f" What it had is in {draft.put_aside(env.root, draft.before, 'replaced')}."
        draft.apply()
    else:
        path, did = draft.put_aside(env.root, draft.after, "proposed"), "proposed"
        note = (
            f" {draft.path.name} is as it was. --apply adds to it, and --rewrite --yes replaces it."
        )
    if flags["as_json"]:
        return show_json({"path": str(path), "outcome": did, "text": draft.after})
    return show(draft.after.rstrip() if flags["preview"] else f"{path} is {did}.{note}")


@click.command()
@click.option("--wiki", "with_wiki", is_flag=True, help="Update the wiki too.")
@click.pass_context
def refresh(ctx: click.Context, with_wiki: bool) -> None:
    """Bring the index up to date, and the facts that `init` put in the handbook.

    \b
    Example:
      quire context refresh
    """
    from quire.handbook.drafting import refreshed

    show(_with_dispatcher(refreshed))
    if with_wiki:
        ctx.invoke(wiki, update=True)


@click.command()
@click.option("--all", "everything", is_flag=True, help="Remove the handbook too.")
@click.option("--dry-run", is_flag=True, help="List it, and remove nothing.")
@_yes
def reset(everything: bool, dry_run: bool, yes: bool) -> None:
    """Remove this project's index, handoffs and proposals.

    \b
    Example:
      quire context reset --yes
    """
    from quire.handbook.drafting import derived, remove

    if not (found := derived(env.paths, env.root, with_handbook=everything)):
        return show("There is nothing to remove.")
    if dry_run:
        return show("\n".join(f"Would remove {path}" for path in found))
    if not (yes or agrees("\n".join(map(str, found)), "Remove these for good?")):
        raise UsageError("Nothing was removed. --yes removes without asking.")
    remove(found)
    return show("\n".join(f"Removed {path}" for path in found))


@click.command()
@json_option
def index(as_json: bool) -> None:
    """Bring the code index up to date, and say which files could not be read.

    \b
    Example:
      quire context index --json
    """
    from quire.handbook.survey import index_of
    from quire.project.index.lookups import IndexSummary, summary_of

    async def summarised(dispatcher: "Dispatcher") -> IndexSummary:
        async with index_of(dispatcher) as store:
            return summary_of(store)

    found = _with_dispatcher(summarised)
    if as_json:
        return show_json(found)
    rows = [[name, f"{lines:,} lines"] for name, lines in found.languages.items()]
    faults = [[path, why] for path, why in found.unparsed.items()]
    parts = [f"{found.files:,} files, {found.lines:,} lines, {found.symbols:,} definitions"]
    if rows:
        parts.append(table(rows))
    if faults:
        parts += f"\nNot read, or read in part: {len(faults):,}", table(faults[:_MOST_UNPARSED])
        if len(faults) > _MOST_UNPARSED:
            parts.append("--json lists them all.")
    return show("\n".join(parts))


@click.command()
@click.option("--update", is_flag=True, help="Write only pages that are missing or stale.")
@click.option("--status", is_flag=True, help="Only say how each page stands.")
@click.option(
    "--depth",
    type=click.Choice(["auto", "simple", "medium", "detailed"], case_sensitive=False),
    help="Plan anew, for up to 4, 10 or 24 pages.",
)
@_route_options
def wiki(update: bool, status: bool, depth: str | None, **flags: Any) -> None:
    """Have workers write a page for each large part of the code. One that you have edited stays.

    \b
    Example:
      quire context wiki --update
    """
    from quire.handbook.wiki_writing import write_wiki

    due = () if status else ("missing", "stale") if update else ("missing", "stale", "current")
    pages = _with_dispatcher(lambda dispatcher: write_wiki(dispatcher, _route(flags), depth, due))
    show(table([[page.state, page.page, page.fault or ""] for page in pages]))
    if failed := sum(page.fault is not None for page in pages):
        raise QuireError(f"{counted(failed, 'page')} could not be written. --update tries again.")


def _route(flags: dict[str, Any]) -> "WorkerTask":
    from quire.core.schema import MisfitError
    from quire.dispatch.request import WorkerTask

    given = {
        "target": flags["target"],
        "model": flags["model"],
        "thinking_level": flags["thinking"],
    }
    try:
        return checked(given, WorkerTask)
    except MisfitError as error:
        raise UsageError(str(error)) from None


def _with_dispatcher(work: "Callable[[Dispatcher], Awaitable[_T]]") -> _T:
    """Run `work` with a dispatcher, and show its workers' progress meanwhile."""
    from quire.session.dispatching import open_dispatcher

    settings = env.load_settings(show_warnings=True)

    async def run(emit: Listener) -> _T:
        async with open_dispatcher(env.paths, env.root, settings, env.api_key, emit) as dispatcher:
            return await work(dispatcher)

    with env.show_progress() as progress:
        return asyncio.run(run(progress))
