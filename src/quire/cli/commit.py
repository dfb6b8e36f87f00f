"""`quire commit`."""

from typing import BinaryIO

import click

from quire.cli.environment import env
from quire.cli.output import json_option, show, show_errors, show_json
from quire.core.errors import UsageError
from quire.core.process import Runner
from quire.core.text import MB
from quire.receipts.commits.committer import CommitResult, Committer
from quire.receipts.commits.repository import Repository


@click.command()
@click.option("-m", "--message", "paragraphs", multiple=True, help="A paragraph of the message.")
@click.option("-F", "--file", type=click.File("rb"), help="Read the message from a file, or -.")
@click.option("-a", "--all", "everything", is_flag=True, help="Stage all but build output first.")
@click.option("--note/--no-note", default=True, help="Put the receipt in a git note (default).")
@json_option
def commit(
    paragraphs: tuple[str, ...], file: BinaryIO | None, everything: bool, note: bool, as_json: bool
) -> None:
    """Commit what is staged, with the trailers that receipts back and a signed receipt.

    You stay the author, and your hooks run. Tested-by is added only if the project's whole suite
    passed on exactly the committed tree.

    \b
    Example:
      quire commit --all -m "Fix the boundary term"
    """
    if bool(paragraphs) == bool(file):
        raise UsageError("Give the message with either -m or -F.")
    message = "\n\n".join(paragraphs)
    if file:
        message = file.read(MB + 1).decode("utf-8-sig", "surrogateescape")
    if len(message) > MB:
        raise UsageError("The message is over 1 MB. Check that -F names the right file.")

    async def make_commit(runner: Runner) -> CommitResult:
        repository = await Repository.containing(runner, env.root)
        attribution = env.load_settings(show_warnings=True).attribution
        committer = Committer(env.paths, repository, attribution)
        return await committer.commit(message, everything=everything, note=note)

    done = env.run_with_processes(make_commit)
    show_errors(done.warnings)
    if as_json:
        made = done.commit
        about = {"commit": made.id, "tree": made.tree, "trailers": made.trailers}
        files = {"added": done.added, "leftOut": done.left_out}
        return show_json(about | files | {"receipt": done.receipt})
    return show(done.report)
