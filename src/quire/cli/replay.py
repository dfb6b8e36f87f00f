"""`quire context replay`."""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import click

from quire.cli.environment import env
from quire.cli.options import OUTPUT_FILE
from quire.cli.output import show, show_error
from quire.core.errors import UsageError, describe_error
from quire.core.records import to_json
from quire.core.text import did_you_mean, format_count, format_table
from quire.evals.replay import simulation
from quire.evals.replay.synthetic import CORPORA, synthetic_traces
from quire.ledger.logs import UnreadableLogError, log_files, read_log
from quire.ledger.trajectory import Trajectory

REPORT_VERSION = 1

_MIN_BUDGET = 2_000
_HEADINGS = {
    "budget": "Budget",
    "policy": "Policy",
    "summaries": "Summaries",
    "prefill_ratio": "Prefill",
    "grounded_edits": "Grounded",
    "recall_tokens": "Recall",
    "retention": "Retention",
    "eviction_precision": "Precision",
    "events": "Events",
    "saturated_events": "Saturated",
}
_REPORT_START = re.compile(rb'\{"version":\d+,"seed":|\| Budget \| Policy \|')
_INPUT = click.Path(readable=False, path_type=Path)


@click.command()
@click.argument("more", metavar="[PATH]...", nargs=-1, type=_INPUT)
@click.option("--sessions", multiple=True, type=_INPUT, help="Logs, or folders of them.")
@click.option(
    "--synthetic",
    metavar="[NAMES]",
    is_flag=False,
    flag_value=",".join(CORPORA),
    help=f"Made-up corpora: {', '.join(CORPORA)}. By default, all.",
)
@click.option(
    "--policies", default=",".join(simulation.REPLAY_POLICIES), metavar="NAMES", show_default=True
)
@click.option("--budgets", default="32000,64000", metavar="SIZES", show_default=True)
@click.option("--seed", default=0, help="For the corpora and the random control.")
@click.option("--json", "json_file", type=OUTPUT_FILE, help="Write the rows as JSON.")
@click.option("--md", "markdown_file", type=OUTPUT_FILE, help="Write the table as Markdown.")
def replay(
    more: tuple[Path, ...],
    sessions: tuple[Path, ...],
    synthetic: str | None,
    policies: str,
    budgets: str,
    seed: int,
    json_file: Path | None,
    markdown_file: Path | None,
) -> None:
    """Measure eviction policies on recorded or made-up sessions. No model is called.

    It reads the logs of Quire, Clio, Claude Code, Codex, pi and mini-swe-agent.

    \b
    Examples:
      quire context replay --synthetic
      quire context replay --sessions ~/.claude/projects --budgets 32k,128k --md table.md
    """
    corpora = _parse_names(synthetic, CORPORA, "--synthetic") if synthetic is not None else []
    names = _parse_names(policies, simulation.REPLAY_POLICIES, "--policies")
    sizes = _parse_budgets(budgets)
    if not (sessions or more or corpora):
        raise UsageError("There is nothing to replay. Give --sessions PATH or --synthetic.")
    for output in filter(None, (json_file, markdown_file)):
        _require_replaceable(output)
    settings = env.load_settings()
    skipped: list[str] = []
    warnings: list[str] = []
    sources: list[Path | str] = [*log_files((*sessions, *more)), *corpora]
    with click.progressbar(sources, label="Replaying", file=sys.stderr, show_pos=True) as bar:
        traces = (
            trace for source in bar for trace in _load_traces(source, seed, skipped, warnings)
        )
        rows = simulation.replay(traces, sizes, names, settings, seed)
    for reason in skipped:
        show_error(f"Skipped: {reason}")
    for warning in warnings:
        show_error(f"Read in part: {warning}")
    if not rows[0].traces:
        raise UsageError(
            "No session could be read. Name .jsonl, .jsonl.zst or .json logs, or their folder."
        )
    cells = [list(_HEADINGS.values()), *map(_format_row, rows)]
    show(
        f"{format_count(rows[0].traces, 'trace')}, {rows[0].requests:,} "
        f"requests\n\n{format_table(cells)}"
    )
    report = {
        "version": REPORT_VERSION,
        "seed": seed,
        "skipped": skipped,
        "warnings": warnings,
        "rows": rows,
    }
    _save(json_file, to_json(report).decode())
    _save(markdown_file, _markdown_table(cells))


def _load_traces(
    source: Path | str, seed: int, skipped: list[str], warnings: list[str]
) -> Iterator[Trajectory]:
    if isinstance(source, str):
        yield from synthetic_traces(source, seed)
        return
    try:
        trace = read_log(source)
    except (UnreadableLogError, UsageError) as error:
        skipped.append(str(error))
    else:
        warnings.extend(trace.warnings)
        yield trace


def _split_list(text: str) -> list[str]:
    return list(dict.fromkeys(text.lower().replace(",", " ").split())) or [""]


def _parse_names(text: str, known: Collection[str], flag: str) -> list[str]:
    names = _split_list(text)
    for name in names:
        if name not in known:
            raise UsageError(f"{flag} does not know `{name}`. {did_you_mean(name, known)}")
    return names


def _parse_budgets(text: str) -> list[int]:
    sizes = []
    for word in _split_list(text):
        size = int(word.replace("k", "000")) if re.fullmatch(r"[0-9]{1,9}k?", word) else 0
        if size < _MIN_BUDGET:
            raise UsageError(
                f"--budgets cannot use `{word}`. Give windows of at least {_MIN_BUDGET} tokens, "
                "as in 32000,64k."
            )
        sizes.append(size)
    return list(dict.fromkeys(sizes))


def _format_row(row: simulation.ReplayRow) -> list[str]:
    values = (getattr(row, name) for name in _HEADINGS)
    return ["-" if v is None else f"{v:.3f}" if isinstance(v, float) else str(v) for v in values]


def _markdown_table(cells: Sequence[list[str]]) -> str:
    rows = [cells[0], ["---"] * len(cells[0]), *cells[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _require_replaceable(output: Path) -> None:
    """Refuse to overwrite anything but a report, such as a log put after --json by mistake."""
    if not output.parent.is_dir():
        raise UsageError(f"Cannot write {output}: its folder does not exist.")
    if output.is_file() and output.stat().st_size:
        with output.open("rb") as file:
            if not _REPORT_START.match(file.read(64)):
                raise UsageError(
                    f"{output} is not an earlier report, so it is not replaced. --json and --md "
                    "each take the file to write, as in --json rows.json."
                )


def _save(path: Path | None, text: str) -> None:
    try:
        if path:
            path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {describe_error(error)}.") from None
