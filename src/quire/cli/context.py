"""`quire context`: the project's handbook, index and wiki, and a session's working set."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from quire.cli.environment import env
from quire.cli.options import combine_options
from quire.cli.output import confirm, json_option, show, show_error, show_json
from quire.cli.replay import replay
from quire.cli.session import open_ledger
from quire.context.recall import recall as recalled
from quire.context.report import ContextReport, PathRow, context_report, working_set_rows
from quire.context.working_set import WorkingSet
from quire.core.errors import QuireError, UsageError
from quire.core.events import Listener
from quire.core.messages import UserMessage
from quire.core.schema import SchemaError, convert_user_input
from quire.core.text import format_count, format_list, format_table
from quire.settings.paths import PROJECT_FOLDER
from quire.settings.schema import WorkingSetSettings

if TYPE_CHECKING:
    from quire.dispatch.dispatcher import Dispatcher
    from quire.dispatch.request import WorkerTask

_T = TypeVar("_T")
_MAX_UNPARSED = 20
_yes = click.option("-y", "--yes", is_flag=True, help="Ask nothing.")
_route_options = combine_options(
    click.option("--target", metavar="ID", help="The worker's target."),
    click.option("--model", metavar="NAME", help="The worker's model."),
    click.option("--thinking", metavar="LEVEL", help="The worker's thinking."),
)
_session_option = click.option(
    "--session", metavar="ID|PATH", help="By default, the newest session here."
)


@click.group(commands=[replay], invoke_without_command=True)
@click.pass_context
def context(ctx: click.Context) -> None:
    """Keep the project's handbook, index and wiki, and see what the model sees.

    With no command, it says which of those there are.

    \b
    Examples:
      quire context init
      quire context working-set
    """
    if not ctx.invoked_subcommand:
        _show_status()


@context.command("working-set")
@_session_option
@json_option
def working_set(session: str | None, as_json: bool) -> None:
    """Show a session's working set and its path index.

    \b
    Example:
      quire context working-set --session k3v9
    """
    figures = context_report(open_ledger(session))
    if as_json:
        return show_json(figures)
    settings = env.load_settings()
    items = [[i.ref, f"{i.tokens:6}", i.evicted or "", i.what] for i in figures.items]
    paths = [[t.path, t.ref, t.action, _line_range(t)] for t in figures.paths]
    sections = [
        format_table(_overview_rows(figures, settings.context.working_set)),
        format_table([["REF", "TOKENS", "EVICTED", "MESSAGE"], *items]),
        format_table([["PATH", "REF", "ACTION", "LINES"], *paths]) if paths else "",
    ]
    return show("\n\n".join(filter(None, sections)))


@context.command()
@click.argument("ref")
@_session_option
def recall(ref: str, session: str | None) -> None:
    """Print an evicted or summarised message as it was. The model does not get it.

    \b
    Example:
      quire context recall 7hq2m4xa
    """
    from quire.agent.history import change_warning

    ledger = open_ledger(session)
    view = WorkingSet(ledger.header.cwd, ledger.branch())
    show(UserMessage(recalled(view, ledger, ref)).text)
    if warning := change_warning(view, ledger, ref):
        show_error(warning)


@context.command()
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
    from quire.handbook.drafting import Adoption, draft_handbook

    if sum(flags[name] for name in ("propose", "apply", "rewrite")) > 1:
        raise UsageError("Give only one of --propose, --apply and --rewrite.")
    adopt: Adoption = "global" if flags["also_global"] else "project" if flags["adopt"] else "none"
    route = None if flags["heuristic"] else _worker_route(flags)
    draft = _with_dispatcher(
        lambda dispatcher: draft_handbook(dispatcher, route, adopt, rewrite=flags["rewrite"])
    )
    path = draft.path
    outcome = "written"
    note = ""
    is_allowed = flags["apply"] or flags["yes"] or not draft.before.strip()
    if flags["preview"] or draft.after == draft.before:
        outcome = "previewed" if flags["preview"] else "unchanged"
    elif not flags["propose"] and (is_allowed or confirm(draft.diff, "Change it so?")):
        if flags["rewrite"] and draft.before:
            note = f" What it had is in {draft.save_proposal(env.root, draft.before, 'replaced')}."
        draft.apply()
    else:
        path = draft.save_proposal(env.root, draft.after, "proposed")
        outcome = "proposed"
        note = (
            f" {draft.path.name} is as it was. --apply adds to it, and --rewrite --yes replaces it."
        )
    if flags["as_json"]:
        return show_json({"path": str(path), "outcome": outcome, "text": draft.after})
    return show(draft.after.rstrip() if flags["preview"] else f"{path} is {outcome}.{note}")


@context.command()
@click.option("--wiki", "with_wiki", is_flag=True, help="Update the wiki too.")
@click.pass_context
def refresh(ctx: click.Context, with_wiki: bool) -> None:
    """Bring the index up to date, and the facts that `init` put in the handbook.

    \b
    Example:
      quire context refresh
    """
    from quire.handbook.drafting import refresh_handbook

    show(_with_dispatcher(refresh_handbook))
    if with_wiki:
        ctx.invoke(wiki, update=True)


@context.command()
@click.option("--all", "everything", is_flag=True, help="Remove the handbook too.")
@click.option("--dry-run", is_flag=True, help="List it, and remove nothing.")
@_yes
def reset(everything: bool, dry_run: bool, yes: bool) -> None:
    """Remove this project's index, handoffs and proposals.

    \b
    Example:
      quire context reset --yes
    """
    from quire.handbook.drafting import list_derived_files, remove_files

    if not (found := list_derived_files(env.paths, env.root, with_handbook=everything)):
        return show("There is nothing to remove.")
    if dry_run:
        return show("\n".join(f"Would remove {path}" for path in found))
    if not (yes or confirm("\n".join(map(str, found)), "Remove these for good?")):
        raise UsageError("Nothing was removed. --yes removes without asking.")
    remove_files(found)
    return show("\n".join(f"Removed {path}" for path in found))


@context.command()
@json_option
def index(as_json: bool) -> None:
    """Bring the code index up to date, and say which files could not be read.

    \b
    Example:
      quire context index --json
    """
    from quire.handbook.drafting import open_index
    from quire.project.index.lookups import IndexSummary, summarize_index

    async def summarise(dispatcher: "Dispatcher") -> IndexSummary:
        async with open_index(dispatcher) as store:
            return summarize_index(store)

    found = _with_dispatcher(summarise)
    if as_json:
        return show_json(found)
    rows = [[name, f"{lines:,} lines"] for name, lines in found.languages.items()]
    faults = [[path, why] for path, why in found.unparsed.items()]
    sections = [f"{found.files:,} files, {found.lines:,} lines, {found.symbols:,} definitions"]
    if rows:
        sections.append(format_table(rows))
    if faults:
        sections += (
            f"\nNot read, or read in part: {len(faults):,}",
            format_table(faults[:_MAX_UNPARSED]),
        )
        if len(faults) > _MAX_UNPARSED:
            sections.append("--json lists them all.")
    return show("\n".join(sections))


@context.command()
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
    pages = _with_dispatcher(
        lambda dispatcher: write_wiki(dispatcher, _worker_route(flags), depth, due)
    )
    show(format_table([[page.state, page.page, page.fault or ""] for page in pages]))
    if failed := sum(page.fault is not None for page in pages):
        raise QuireError(
            f"{format_count(failed, 'page')} could not be written. --update tries again."
        )


def _show_status() -> None:
    from quire.handbook.files import load_handbooks
    from quire.handbook.wiki import search_pages

    root = env.root
    rows = [
        ["handbook", f"{p.path} ({len(p.text):,} characters)"]
        for p in load_handbooks(env.paths.config, root)
    ]
    rows = rows or [["handbook", "none; `quire context init` drafts one"]]
    rules = [path.name for path in (root / PROJECT_FOLDER / "rules").rglob("*.md")]
    rows.append(["rules", format_list(sorted(rules), 10) or "none"])
    place = env.paths.index_of(root)
    rows.append(
        ["index", str(place) if place.exists() else "none yet; it is built at its first use"]
    )
    rows.append(["wiki", format_count(len(search_pages(root, "")), "page")])
    show(format_table(rows))


def _overview_rows(figures: ContextReport, settings: WorkingSetSettings) -> list[list[str]]:
    in_view = (
        f"{figures.tokens:,} of {figures.window or 0:,} tokens, {figures.fixed_tokens:,} fixed"
    )
    return [
        ["session", figures.session_id],
        ["in view", in_view],
        *working_set_rows(figures, settings),
    ]


def _line_range(touch: PathRow) -> str:
    return f"{touch.lines[0]}-{touch.lines[1] or 'end'}" if touch.lines else ""


def _worker_route(flags: dict[str, Any]) -> "WorkerTask":
    """Return the route that --target, --model and --thinking give the workers."""
    from quire.dispatch.request import WorkerTask

    given = {
        "target": flags["target"],
        "model": flags["model"],
        "thinking_level": flags["thinking"],
    }
    try:
        return convert_user_input(given, WorkerTask)
    except SchemaError as error:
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
