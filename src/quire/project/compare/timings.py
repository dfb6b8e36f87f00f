"""Telling the numbers in which a program reports its own speed, or the time, from its results."""

import math
import os
import re
import time
from collections.abc import Sequence

from quire.core.records import Record
from quire.project.compare.shell import Measurement

_SCALES = {"ns": 1e-9, "ms": 1e-3, "milli": 1e-3, "min": 60}
_SCALES |= dict.fromkeys(("us", "µs", "μs", "micro"), 1e-6)
_UNIT = r"[nuµμm]s|s|(?:milli|micro)?sec(?:ond)?s?|min"
_NUMBER = re.compile(
    r"(?<![\w.])(\d\d?:\d\d:\d\d(?:[.,]\d+)?|[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eEdD][-+]?\d++)?+)"
    rf"(?![a-fA-F])(?:\s*+\(?({_UNIT})\b(?!/)\)?)?"
)
_ISO_SEPARATOR = re.compile(r"(?<=\d{4}-\d\d-\d\d)T(?=\d\d:)")
_DURATION = re.compile(
    r"elapsed|\b(wall|cpu|run|execution)[ _-]?(time|clock|s\b|sec)|\btook|time taken"
)
_SIMULATED = re.compile(r"simulat|physical|model")
_SPEED = re.compile(r"grind time|flop/s|[mgt]flops|lups\b|ns/day|\b(it|iter|steps?)/s")
_MAYBE_DURATION = re.compile(
    r"^\W*(total )?(time|duration)\W*(m?s\W*)?$|(done|finished|completed|solved) in"
)
_MAYBE_COST = re.compile(
    r"tim(e|ing)|duration|\bsec|\bfom\b|throughput|bandwidth|perf|flops|memory|\brss|\bpid\b"
    r"|\b(wall|cpu)\W*$"
    r"|\b(?:[kmgt]i?b|z|zones|cells|points|ops|updates|elements|samples)(?:/| per )s"
)
# What closes one number's phrase, when the next number's name follows.
_PHRASE_END = re.compile(
    r".*[,;|](?=[^a-z]*[a-z])|(?:\S*flops?|\S*lups|\S+/\w+|elapsed)\)? (?=[a-z])(?!time|wall|cpu)"
)
_CLOCK_SLACK = 2
_CLOCK_DIGITS = 4  # a measured time with more does not come out the same twice


class TextLine(Record, frozen=True):
    """A line as its `numbers`, their `units` of time, and the `texts` before, between and after."""

    texts: list[str]
    numbers: list[str]
    units: list[str | None]


def split_line(line: str) -> TextLine:
    parts = _NUMBER.split(_ISO_SEPARATOR.sub(" ", line))
    return TextLine([" ".join(text.split()) for text in parts[::3]], parts[1::3], parts[2::3])


def parse_number(word: str) -> int | float | None:
    """Return a number's value. A time of day has none, nor has what is too large for a float."""
    if ":" in word or len(word) > 300:
        return None
    value = int(word) if word.lstrip("+-").isdigit() else float(word.lower().replace("d", "e"))
    return value if math.isfinite(value) else None


def timing_places(
    lines: Sequence[tuple[TextLine, Measurement]],
    varying: set[int],
    repeated: set[int],
    headings: Sequence[str],
) -> set[int]:
    """Return which numbers of a line are timings, given that line from each of two runs.

    The `varying` ones differed between runs of either's code, and the `repeated` ones were the same
    in two runs of the first's. `headings` name a table's columns.
    """
    first = lines[0][0]
    places: set[int] = set()
    for at in range(len(first.numbers)):
        column = len(headings) - len(first.numbers) + at
        label = _split_phrases(first, at)[1]
        if 0 <= column < len(headings) and not label.endswith(("=", ":")):
            label += f" {headings[column].lower()}"
        named = f"{label} {_split_phrases(first, at + 1)[0].partition(' ')[0]}"
        continues = at - 1 in places and not re.search(r"[a-z]", re.sub(r"\(.*?\)", "", label))
        is_cost = bool(first.units[at] or _DURATION.search(named) or _MAYBE_COST.search(named))
        is_measured = (at in varying and (is_cost or continues)) or _is_own_duration(
            label, lines, at
        )
        if (
            (is_measured and not (at in repeated and _digits(first.numbers[at]) > _CLOCK_DIGITS))
            or _SPEED.search(named)
            or all(_is_now(line.numbers[at], run) for line, run in lines)
        ):
            places.add(at)
    return places


def _split_phrases(line: TextLine, at: int) -> tuple[str, str]:
    """Split a text into what belongs to the number before it, and to the number after it."""
    text = line.texts[at].lower()
    if at == len(line.numbers):
        return text, ""
    end = found.end() if at and (found := _PHRASE_END.match(text)) else 0
    return text[:end], text[end:]


def _digits(word: str) -> int:
    """Count a number's significant digits."""
    return len(re.sub(r"[eEdD].*|\D", "", word).strip("0"))


def _share_of_run(line: TextLine, at: int, run: Measurement) -> float:
    """Return a number, as a duration, over that of its run."""
    value = parse_number(line.numbers[at])
    scale = _SCALES.get((line.units[at] or "")[:5], 1)
    return -1 if value is None else value * scale / (run.seconds + 0.05)


def _is_own_duration(label: str, lines: Sequence[tuple[TextLine, Measurement]], at: int) -> bool:
    """Tell whether a number is named as a duration, and fits the time that its runs took."""
    shares = [_share_of_run(line, at, run) for line, run in lines]
    if min(shares) < 0 or _SIMULATED.search(label):
        return False
    if _DURATION.search(label):
        return max(shares) <= 2 * ((os.cpu_count() or 1) if "cpu" in label else 1)
    differs = len({line.numbers[at] for line, _ in lines}) > 1
    return differs and bool(_MAYBE_DURATION.search(label)) and all(0.3 <= s <= 1 for s in shares)


def _is_now(word: str, run: Measurement) -> bool:
    """Tell whether a time of day, or a Unix time, lies within a run."""
    length = run.seconds + 5 * _CLOCK_SLACK  # the sandbox starts first
    if ":" not in word:
        return 0 <= (parse_number(word) or 0) - run.started + _CLOCK_SLACK <= length
    hours, minutes, seconds = map(int, re.split("[:.,]", word)[:3])
    since = 3600 * hours + 60 * minutes + seconds - run.started + _CLOCK_SLACK
    zones = (0, time.localtime(run.started).tm_gmtoff)
    return any((since - zone) % 86_400 <= length for zone in zones)
