"""`quire context`."""

import click

from quire.cli import knowledge
from quire.cli.environment import env
from quire.cli.output import json_option, show, show_json
from quire.cli.replay import replay
from quire.cli.session import open_reader
from quire.context.recall import recall as recalled
from quire.context.report import ContextReport, PathRow, report, working_set_rows
from quire.context.working_set import WorkingSet
from quire.core.messages import UserMessage
from quire.core.text import table
from quire.settings.schema import WorkingSetSettings

session_option = click.option(
    "--session", metavar="ID|PATH", help="By default, the newest session here."
)


@click.group(
    commands=[
        replay,
        knowledge.init,
        knowledge.refresh,
        knowledge.reset,
        knowledge.index,
        knowledge.wiki,
    ],
    invoke_without_command=True,
)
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
        knowledge.show_status()


@context.command("working-set")
@session_option
@json_option
def working_set(session: str | None, as_json: bool) -> None:
    """Show a session's working set and its path index.

    \b
    Example:
      quire context working-set --session k3v9
    """
    figures = report(open_reader(session))
    if as_json:
        return show_json(figures)
    settings = env.load_settings()
    items = [[i.ref, f"{i.tokens:6}", i.evicted or "", i.what] for i in figures.items]
    paths = [[t.path, t.ref, t.action, _lines(t)] for t in figures.paths]
    parts = [
        table(_overview(figures, settings.context.working_set)),
        table([["REF", "TOKENS", "EVICTED", "MESSAGE"], *items]),
        table([["PATH", "REF", "ACTION", "LINES"], *paths]) if paths else "",
    ]
    return show("\n\n".join(filter(None, parts)))


@context.command()
@click.argument("ref")
@session_option
def recall(ref: str, session: str | None) -> None:
    """Print an evicted or summarised message as it was. The model does not get it.

    \b
    Example:
      quire context recall 7hq2m4xa
    """
    ledger = open_reader(session)
    view = WorkingSet(ledger.header.cwd, ledger.branch())
    show(UserMessage(recalled(view, ledger, ref)).text)


def _overview(figures: ContextReport, settings: WorkingSetSettings) -> list[list[str]]:
    in_view = (
        f"{figures.tokens:,} of {figures.window or 0:,} tokens, {figures.fixed_tokens:,} fixed"
    )
    return [
        ["session", figures.session_id],
        ["in view", in_view],
        *working_set_rows(figures, settings),
    ]


def _lines(touch: PathRow) -> str:
    return f"{touch.lines[0]}-{touch.lines[1] or 'end'}" if touch.lines else ""
