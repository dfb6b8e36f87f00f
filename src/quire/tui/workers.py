"""A worker that has ended, as a block of the transcript."""

from collections.abc import Iterator

from quire.core.text import one_line
from quire.core.work import RunJudgement, WorkerRun
from quire.tui.ink import render_line, render_lines, styled


def _render_worker(
    run: WorkerRun, end: RunJudgement, width: int, *, unfolded: bool
) -> Iterator[str]:
    """Render a finished worker. The model's own are folded, since its call's result has them."""
    from quire.dispatch.reports import MAX_SHOWN, contract_state, heading, spending, tool_line

    yield render_line(styled(heading(run), "strong"), width)
    rail = [(one_line(run.commission.task, width - 8), "quiet")]
    if unfolded:
        rail += [(run.answer[:MAX_SHOWN].strip(), "plain"), (tool_line(run), "quiet")]
    for text, tone in [*rail, (end.detail or "", "bad")]:
        for paragraph in text.splitlines():
            lines = list(render_lines(styled(paragraph, tone), width - 4, 0)) or [""]
            yield from (render_line(styled("│", "quiet"), width) + f" {line}" for line in lines)
    is_ok = end.outcome == "succeeded"
    facts = ["✓ ok" if is_ok else f"✗ {end.outcome}", spending(run), contract_state(end)]
    yield render_line(styled(f"└ {' · '.join(facts)}", "quiet" if is_ok else "bad"), width)
