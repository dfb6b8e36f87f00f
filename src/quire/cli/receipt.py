"""`quire receipt`."""

import os
from functools import partial
from pathlib import Path

import click
import msgspec

from quire.cli.environment import env
from quire.cli.output import (
    json_option,
    local_time,
    show,
    show_error,
    show_errors,
    show_json,
    show_table,
)
from quire.core.errors import UsageError
from quire.core.process import Runner
from quire.core.text import KB, format_count, format_dollars, format_table, one_line
from quire.receipts import keys
from quire.receipts.archive import RunArchive, runs_in_project
from quire.receipts.display import VERIFICATION_LABELS, receipt_rows, verdict_rows
from quire.receipts.envelope import key_id
from quire.receipts.index import RunRow
from quire.receipts.verifying import ReceiptVerdict, verify_file

_receipt_argument = click.argument("name", metavar="[RUN|FILE]", required=False)
_commit_option = click.option(
    "--commit", "revision", metavar="REV", help="The receipt of this commit."
)


@click.group()
def receipt() -> None:
    """List, show and verify the signed receipts of runs and commits.

    The start of an id is enough to name a run.

    \b
    Example:
      quire receipt verify --commit HEAD
    """


@receipt.command("list")
@click.option("--all", "everywhere", is_flag=True, help="Include other projects.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@json_option
def list_(everywhere: bool, limit: int | None, as_json: bool) -> None:
    """List this project's runs, newest first.

    \b
    Example:
      quire receipt list --limit 10
    """
    runs = RunArchive(env.paths)
    every = runs.rows() if everywhere else runs_in_project(env.paths, runs.rows(), env.root)
    rows = every[: limit or env.load_configuration().settings.guardrails.max_dispatch_runs]
    if len(every) > len(rows) and not limit:
        show_error(f"These are the newest runs. `--limit {len(every)}` lists them all.")
    trusted = keys.trusted_signers(runs.paths).keys()
    show_errors(runs.faults)
    if untrusted := [row.run_id for row in rows if row.signers and not trusted & row.signers]:
        show_error(
            f"{format_count(len(untrusted), 'receipt')}, such as "
            f"{untrusted[0]}, has no trusted signer."
        )
    if as_json:
        show_json({"runs": rows})
    else:
        heading = ["RUN", "STARTED", "OUTCOME", "CHANGES", "TOKENS", "COST", "TASK"]
        empty = "There are no runs here yet. `quire receipt list --all` looks in every project."
        show_table(heading, map(_run_row, rows), empty=empty)


@receipt.command("show")
@_receipt_argument
@_commit_option
@json_option
def show_(name: str | None, revision: str | None, as_json: bool) -> None:
    """Print a receipt, by default this project's newest. Exit 1 if it does not verify.

    \b
    Example:
      quire receipt show k3v9 --json
    """
    verdict = _find_and_verify(name, revision)
    if verdict.signed and as_json:
        show_json(msgspec.json.decode(verdict.signed.statement))
    elif verdict.receipt:
        show(format_table(receipt_rows(verdict.receipt)))
    show_errors(verdict.faults)
    env.exit(bool(verdict.faults))


@receipt.command()
@_receipt_argument
@_commit_option
@json_option
def verify(name: str | None, revision: str | None, as_json: bool) -> None:
    """Check a receipt. Exit 1 if anything was changed or its signer is not trusted.

    \b
    Examples:
      quire receipt verify k3v9
      quire receipt verify --commit HEAD
    """
    verdict = _find_and_verify(name, revision)
    if as_json:
        digest = verdict.signed and verdict.signed.digest
        show_json({"verified": not verdict.faults, "digest": digest, "points": verdict.aspects})
    else:
        show(
            f"{format_table(verdict_rows(verdict))}\n"
            f"{'NOT verified' if verdict.faults else 'Verified'}."
        )
    env.exit(bool(verdict.faults))


@receipt.command()
def key() -> None:
    """Print this installation's public key, for a reviewer to trust.

    \b
    Example:
      quire receipt key > lab.pub
    """
    show(key_id(keys.signing_key(env.paths)))


@receipt.command()
@click.argument("given", metavar="[KEY|FILE]", required=False)
@click.option("--name", help="Whose key it is.")
@click.option("--remove", is_flag=True, help="Stop trusting it.")
def trust(given: str | None, name: str | None, remove: bool) -> None:
    """Accept receipts that a public key has signed. With no key, list those that are trusted.

    \b
    Example:
      quire receipt trust lab.pub --name "The lab's cluster"
    """
    paths = env.paths
    if given is None and (name or remove):
        raise UsageError("Give the key, or a file that holds it.")
    if given is None:
        rows = [[public, owner] for public, owner in keys.trusted_signers(paths).items()]
        return show_table(["KEY", "NAME"], rows, empty="No key is trusted yet.")
    public = keys.parse_public_key(_read_key_file(Path(given)) if os.path.isfile(given) else given)  # noqa: PTH113
    if not remove:
        owner = name or keys.trusted_signers(paths).get(public) or "an unnamed key"
        keys.update_signers(paths, lambda names: names.update({public: owner}))
        return show(f"Receipts signed by {owner} ({public[:16]}…) are now trusted.")
    if public not in keys.trusted_signers(paths):
        raise UsageError("That key is not trusted. `quire receipt trust` lists those that are.")
    keys.update_signers(paths, lambda names: names.pop(public, None))
    if public in keys.trusted_signers(paths):
        raise UsageError(f"That key is in use. Delete {paths.signing_key} to retire it.")
    return show(f"{public[:16]}… is no longer trusted.")


def _find_and_verify(name: str | None, revision: str | None) -> ReceiptVerdict:
    paths = env.paths
    if revision is not None and name is not None:
        raise UsageError("Give a run, a file or --commit, and only one of them.")
    if revision is not None:
        return env.run_with_processes(partial(_verify_commit, revision))
    if name and os.path.isfile(name):  # noqa: PTH113
        return verify_file(paths, Path(name))
    runs = RunArchive(paths)
    path = runs.newest(env.root) if name is None else runs.find(name)
    show_errors(runs.faults)
    return verify_file(paths, path)


async def _verify_commit(revision: str, runner: Runner) -> ReceiptVerdict:
    from quire.receipts.commits.repository import Repository
    from quire.receipts.commits.verifying import verify_commit

    return await verify_commit(env.paths, await Repository.containing(runner, env.root), revision)


def _run_row(row: RunRow) -> list[str]:
    state = row.outcome, VERIFICATION_LABELS[row.verification]
    spent = f"{row.tokens:,}", format_dollars(row.cost_usd, row.cost_estimated)
    return [row.run_id, local_time(row.started_at), *state, *spent, one_line(row.task, 50)]


def _read_key_file(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(KB)
