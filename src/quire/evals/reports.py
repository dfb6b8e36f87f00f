"""Reports of an eval or a comparison, as text, JSON, Markdown, JUnit or SWE-bench lines."""

import json
import re
from collections.abc import Callable, Iterator
from xml.etree import ElementTree

from quire.core.records import to_json
from quire.core.text import (
    escape_controls,
    format_count,
    format_duration,
    format_list,
    format_table,
    one_line,
)
from quire.evals.artifact import EvalArtifact, ItemResult
from quire.evals.comparing import Comparison, MetricChange, wilson
from quire.evals.metrics import MetricValue

_HEADING = ["TASK", "TARGET", "RESULT", "TIME", "TOKENS", "WHY"]


def outcome_label(result: ItemResult) -> str:
    solved = result.metrics.get("task.solved")
    more = "" if solved is None else ", solved" if solved else ", not solved"
    return (result.failure_class or "passed") + more + ", false claim" * result.is_false_claim


def score_lines(artifact: EvalArtifact) -> Iterator[str]:
    for target in artifact.matrix:
        if not (own := [each for each in artifact.results if each.target == target]):
            continue
        passed = [each.passed for each in own]
        solved = [bool(r.metrics["task.solved"]) for r in own if "task.solved" in r.metrics]
        facts = [_rate(passed, "passed")] if passed != solved else []
        facts += [_rate(solved, "solved")] if solved else []
        time = _total(own, "latency.wallMs", lambda ms: format_duration(ms / 1000))
        tokens = _total(own, "tokens.total", "{:,} tokens".format)
        facts += time or "time unmeasured", tokens or "tokens unmeasured"
        if any("runner.claimedSuccess" in each.metrics for each in own):
            claims = sum(each.is_false_claim for each in own)
            facts.append(f"{format_count(claims, 'false claim')} of success")
        yield f"{target}: {', '.join(facts)}."
    if unready := sum(each.failure_class == "setup_failed" for each in artifact.results):
        yield f"{unready} could not be set up, which says nothing of the model."
    if silent := sum(r.is_unanswered and "runner.replies" in r.metrics for r in artifact.results):
        yield f"{silent} got no reply, which may be the server's fault."
    yield from (f"Threshold failed: {breach}." for breach in artifact.breaches)


def _total(results: list[ItemResult], metric: str, describe: Callable[[int], str]) -> str | None:
    """Describe a metric's sum over the runs that have it. One that timed out has no tokens."""
    values = [int(each.metrics[metric]) for each in results if metric in each.metrics]
    share = "" if len(values) == len(results) else f" in {len(values)} of the runs"
    return describe(sum(values)) + share if values else None


def _rate(outcomes: list[bool], word: str) -> str:
    low, high = wilson(sum(outcomes), len(outcomes))
    return f"{sum(outcomes)} of {len(outcomes)} {word} (95% interval {low:.0%} to {high:.0%})"


def comparison_text(found: Comparison) -> str:
    rows = [
        ["", "BASELINE", "CANDIDATE", "CHANGE", "95% INTERVAL"],
        _change_row("pass rate", found.pass_rate, ".0%"),
        _change_row("tokens a run", found.tokens, ",.0f"),
        _change_row("ms a run", found.wall_ms, ",.0f"),
    ]
    lists = {
        "Broken": found.broken,
        "Mended": found.mended,
        "Only in the baseline": found.missing,
        "Only in the candidate": found.added,
        "Conditions": found.conditions,
        "Components": found.components.lines or ["the same"],
    }
    sections = (f"{title}: {format_list(names, 30)}." for title, names in lists.items() if names)
    return "\n".join([f"{found.baseline} to {found.candidate}", format_table(rows), "", *sections])


def _change_row(title: str, change: MetricChange | None, form: str) -> list[str]:
    if change is None:
        return [title, "", "", "unmeasured", ""]
    interval = " to ".join(f"{end:+{form}}" for end in change.interval or ()) or "too few tasks"
    sides = f"{change.baseline:{form}}", f"{change.candidate:{form}}"
    return [title, *sides, f"{change.candidate - change.baseline:+{form}}", interval]


def _cells(result: ItemResult) -> list[str]:
    wall = result.metrics.get("latency.wallMs")
    tokens = result.metrics.get("tokens.total")
    time = "" if wall is None else format_duration(float(wall) / 1000)
    spent = f"{tokens:,}" if tokens else "-"
    why = one_line(result.detail, 160)
    return [result.name, str(result.target), outcome_label(result), time, spent, why]


def _text(artifact: EvalArtifact) -> str:
    rows = format_table([_HEADING, *map(_cells, artifact.results)])
    return "\n".join(
        [f"{artifact.suite.get('id')} · {artifact.eval_id}", rows, "", *score_lines(artifact)]
    )


def _markdown(artifact: EvalArtifact) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~#$]", r"\\\g<0>", escape_controls(text).replace("\n", " "))

    rows = [[each.capitalize() for each in _HEADING], *map(_cells, artifact.results)]
    lines = [f"| {' | '.join(map(escape, row))} |" for row in rows]
    lines.insert(1, "|---" * len(_HEADING) + "|")
    title = escape(f"{artifact.suite.get('id')} · {artifact.eval_id}")
    return "\n".join(
        [f"# {title}", "", *(f"- {escape(s)}" for s in score_lines(artifact)), "", *lines]
    )


def _junit(artifact: EvalArtifact) -> str:
    """Return JUnit XML, with a case for each item and for each threshold that failed."""

    def escape(text: str) -> str:
        return re.sub("[\ufffe\uffff]", "", escape_controls(text))

    cases: list[tuple[str, MetricValue, str | None, str]] = []
    for each in artifact.results:
        wall = each.metrics.get("latency.wallMs", 0)
        cases.append((f"{each.name} [{each.target}]", wall, each.failure_class, each.detail))
    for number, why in enumerate(artifact.breaches, start=1):
        cases.append((f"threshold {number}", 0, "threshold", why))
    name = escape(artifact.suite.get("id", ""))
    top = ElementTree.Element("testsuites")
    counts = {"tests": len(cases), "failures": sum(bool(case[2]) for case in cases), "errors": 0}
    suite = ElementTree.SubElement(
        top, "testsuite", {k: str(n) for k, n in counts.items()}, name=name
    )
    for title, ms, kind, why in cases:
        seconds = f"{float(ms) / 1000:.3f}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=name, name=escape(title), time=seconds
        )
        if kind:
            ElementTree.SubElement(case, "failure", type=kind, message=escape(why))
    ElementTree.indent(top)
    return str(ElementTree.tostring(top, "us-ascii", xml_declaration=True), "ascii")


def _swe_jsonl(artifact: EvalArtifact) -> str:
    rows = (
        {
            "instance_id": each.task_id,
            "model_name_or_path": each.artifacts.get("model") or str(each.target),
            "model_patch": each.artifacts.get("patch", ""),
            "status": each.failure_class or "passed",
            "pass": each.passed,
        }
        for each in artifact.results
    )
    return "\n".join(json.dumps(row) for row in rows)


REPORT_FORMATS: dict[str, Callable[[EvalArtifact], str]] = {
    "text": _text,
    "json": lambda artifact: to_json(artifact).decode(),
    "md": _markdown,
    "junit": _junit,
    "swe-jsonl": _swe_jsonl,
}
