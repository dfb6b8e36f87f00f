"""What a task says about checking, and what an answer claims. Both are read as English."""

import os
import re
import shutil
from pathlib import Path

from quire.core.records import Record

_MOST = 20_000  # characters at each end of a text; its middle is likely to be a pasted log

_RUNNERS = (
    r"(?:make (?:test|check)|pytest|ctest|python3? -m (?:pytest|unittest)"
    r"|(?:cargo|go|meson|fpm|npm) test)"
)
_TESTS = r"(?:unit |regression )?(?:tests?|test suite|checks?)"
_SUBJECT = rf"`(?P<quoted>[^`\n]{{1,500}})`|\b(?P<runner>{_RUNNERS})\b|\b{_TESTS}\b"
_MODAL = r"(?:must|should|shall|has to|have to|needs? to|ought to) (?:\w+ ){0,2}?"
_SO_THAT = (
    r"\b(?:so|so that|until|such that|ensure|make sure|make|get|confirm)\b(?:\W+\w+){0,3}\W*$"
)
_PASS = r"(?:pass(?:es|ing)?|(?:be|is|are|stays?|go(?:es)?) green|exits? (?:with )?(?:0|zero))\b"
_WORK = r"(?:succeeds?|works?|runs?)\b"
_TO_RUN = (
    r"\b(?:run|(?:check|verify|test|confirm)\w*(?: \w+){0,3} (?:with|using|by running|via))\W*$"
)
_NEGATION = r"\b(?:not|never|no need to|without|skip|avoid|cannot)\b|n['’]t\b"
_NOT_NOW = rf"(?:{_NEGATION})(?: \w+){{0,2}} (?:run|running|execut\w+)\b|\bskip\b"
_SOMEONE_ELSE = r"\b(?:i|we)(?:['’]ll| will| can| ran)\b"
_ASKS_FOR_WORDS = r"^\W*(?:why|what|how|which|where|does|do|is|are|can|should|would|explain)\b.*\?"
_TO_MEND = r"(?:^|[.!?:,]\s+|\band )(?:please )?(?:fix|mend|repair)\b"
_ERRAND = r"\b(?:(?:un)?install|deploy|publish|upload|release|push|\w*clean|rm|sbatch)\b"
_CLAIM = (
    rf"\b(?:{_TESTS}|suite|build|pytest|ctest|everything)\W+(?:\w+,? ){{0,3}}?"
    r"(?:pass(?:es|ed|ing)?|green|succeed(?:s|ed)?|successful(?:ly)?)\b"
    rf"|\bpass(?:es|ed|ing) (?:\w+ ){{0,2}}?{_TESTS}\b|\b\d+ passed\b"
)
_NO_CLAIM = (
    rf"{_NEGATION}|\b(?:no|fail\w*|should|would|will|may|might|if|whether|until|once|unless)\b"
)


class NamedCheck(Record, frozen=True):
    """With no `command`, the project's own test is meant. One that is `forbidden` is not run."""

    command: str | None = None
    must_pass: bool = False
    forbidden: bool = False


def named_check(task: str, root: Path) -> NamedCheck:
    """Find the check that a task names. A command that it only mentions is none."""
    text = re.sub(r"(?s)```.*?```", "", _ends(task))
    asks_for_repair = bool(re.search(_TO_MEND, text, re.IGNORECASE | re.MULTILINE))
    command, must_pass, forbidden = None, False, False
    for sentence in _sentences(text):
        for found in re.finditer(_SUBJECT, sentence, re.IGNORECASE):
            before, after = sentence[: found.start()].lower(), sentence[found.end() :].lower()
            given = (found["quoted"] or found["runner"] or "").strip()
            is_test = not given or bool(re.search("test|check", given, re.IGNORECASE))
            if re.search(rf"(?:{_NOT_NOW})(?: \w+){{0,3}}\W*$", before[-80:]):
                forbidden |= is_test
                continue
            if re.search(_ASKS_FOR_WORDS, sentence, re.IGNORECASE) or re.search(
                _SOMEONE_ELSE, before
            ):
                continue
            is_harmless = is_test and not re.search(_ERRAND, given)
            is_broken = re.match(r"\W*(?:\w+ )?fail", after) or re.search(r"failing\W*$", before)
            required = _is_required(before, after, _PASS) or (
                is_harmless
                and (_is_required(before, after, _WORK) or (asks_for_repair and bool(is_broken)))
            )
            is_command = _is_command(given, root)
            if is_command and required and not (command and must_pass):
                command = given
            elif is_command and is_harmless and (is_broken or re.search(_TO_RUN, before[-80:])):
                command = command or given
            must_pass |= required and (is_test or is_command)
    return NamedCheck(command, must_pass and not forbidden, forbidden and not command)


def claims_a_pass(answer: str) -> bool:
    """Tell whether some clause of an answer says, without doubt, that a check passed."""
    clauses = re.split(r"[.!?;]\s|\n|\bbut\b", _ends(answer).lower().replace("`", ""))
    return any(re.search(_CLAIM, each) and not re.search(_NO_CLAIM, each) for each in clauses)


def _ends(text: str) -> str:
    return text if len(text) <= 2 * _MOST else f"{text[:_MOST]}\n{text[-_MOST:]}"


def _sentences(text: str) -> list[str]:
    """A full stop inside backticks ends nothing. A line that is far too long is not prose."""
    lines = (line for line in text.splitlines() if len(line) <= _MOST)
    pattern = r"(?:`[^`]*`|[^.!?]|[.!?](?=\S))+[.!?]?"
    return [sentence[:1_000] for line in lines for sentence in re.findall(pattern, line)]


def _is_required(before: str, after: str, outcome: str) -> bool:
    """Tell whether the words round a subject demand an outcome of it."""
    if re.search(rf"(?:{_NEGATION})(?: \w+){{0,3}}\W*$", before[-80:]):
        return False
    if re.search(rf"\b{_MODAL}{outcome}(?: the| all)?\W*$", before[-80:]):
        return True
    follows = re.match(
        rf"\W*(?:(?:command|still|all|to|again) )*(?P<modal>{_MODAL})?{outcome}", after
    )
    if not follows or re.search(_NEGATION, follows[0]):
        return False
    return bool(follows["modal"] or re.search(_SO_THAT, before[-80:]))


def _is_command(text: str, root: Path) -> bool:
    """Tell a command from the name of a test or a function, by whether its program exists."""
    words = [word for word in text.split() if not re.match(r"\w+=", word)]
    if not words or words == ["test"] or "\0" in text:
        return False
    if "/" in words[0]:
        return os.path.isfile(root / words[0]) and os.access(root / words[0], os.X_OK)  # noqa: PTH113
    return words[0] in ("cd", "source", "module") or bool(shutil.which(words[0]))
