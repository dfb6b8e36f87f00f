"""`quire usage`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from quire.cli.environment import env
from quire.cli.output import show, show_error, show_json
from quire.core.text import format_count, format_dollars, format_table

_TOKEN_COLUMNS = {
    "INPUT": "input",
    "CACHE READ": "cacheRead",
    "CACHE WRITE": "cacheWrite",
    "OUTPUT": "output",
}


@click.group()
def usage() -> None:
    """See what past sessions used and cost.

    \b
    Example:
      quire usage report
    """


@usage.command()
@click.option(
    "--repo",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="PATH",
    help="Only sessions in this folder or under it.",
)
@click.option(
    "--days", type=click.IntRange(1, 36_500), default=30, metavar="N", help="By default 30."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON lines.")
def report(repo: Path | None, days: int, as_json: bool) -> None:
    """Report sessions, tokens, cost, tools and commands.

    It only reads, and shows no argument of any command.

    \b
    Example:
      quire usage report --repo . --days 7
    """
    from quire.reports.usage.findings import list_findings
    from quire.reports.usage.tally import count_usage

    found = list_findings(count_usage(env.paths, days, repo, show_error))
    if as_json:
        for finding in found:
            show_json(finding)
        return
    facts = defaultdict(list)
    for finding in found:
        facts[finding.get("fact", "opportunity")].append(finding)
    sections = [
        f"The last {format_count(days, 'day')}, in {repo or 'all projects'}\n"
        f"{_overview_table(facts)}",
        _spending_table([*facts["model-usage"], *facts["tokens"]]),
        _fact_table(facts["top-tool"], "tool", "count", "errors", "blocked"),
        _fact_table(facts["bash-shape"], "shape", "count", "sessions"),
        "\n".join(each["suggestion"] for each in facts["opportunity"]),
    ]
    show("\n\n".join(filter(None, sections)))


def _overview_table(facts: dict[str, list[dict[str, Any]]]) -> str:
    sessions = "unknown: no session is stored"
    calls = "unknown: there is no audit log"
    for fact in facts["sessions"]:
        sessions = f"{fact['value']:,}, with {format_count(fact['turns'], 'turn')}"
    for fact in facts["audit-tool-calls"]:
        calls = "{value:,}: {allowed:,} allowed, {denied:,} denied; {asked:,} needed approval"
        calls = calls.format_map(fact)
    return format_table([["sessions", sessions], ["audited calls", calls]])


def _spending_table(facts: list[dict[str, Any]]) -> str:
    if not facts:
        return ""
    rows = [["MODEL", "REQUESTS", *_TOKEN_COLUMNS, "COST"]]
    for fact in facts:
        counts = (fact[key] for key in ("apiCalls", *_TOKEN_COLUMNS.values()))
        labels = ("unknown" if count is None else f"{count:,}" for count in counts)
        rows.append([fact.get("model", "total"), *labels, _cost_label(fact)])
    lines = [format_table(rows)]
    if count := facts[-1]["unmeasuredCalls"]:
        lines.append(f"No token counts came with {format_count(count, 'request')}.")
    if count := facts[-1]["estimatedCalls"]:
        requests = format_count(count, "request")
        lines.append(f"Tokens and cost are estimated for {requests} with incomplete usage.")
    return "\n".join(lines)


def _cost_label(fact: dict[str, Any]) -> str:
    label = format_dollars(fact["costUsd"], fact["estimated"])
    if fact["costPartial"] and fact["costUsd"] is not None:
        return f"at least {label} ({format_count(fact['unpricedCalls'], 'request')} unpriced)"
    return label


def _fact_table(facts: list[dict[str, Any]], *keys: str) -> str:
    rows = [[str(fact[key]) for key in keys] for fact in facts]
    return format_table([[key.upper() for key in keys], *rows]) if rows else ""
