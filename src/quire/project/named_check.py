"""The check that a task names. The task is read as English, and an unclear one names none."""

import os
import re
from pathlib import Path

from quire.core.records import Record

_MAX_CHARS = 20_000  # read at each end of a task; its middle is likely to be a pasted log
_NEARBY = 80  # characters before a subject that can bear on it

# What a sentence can be about: a quoted command, a usual one without quotes, or the tests.
_SUBJECT = (
    r"`(?P<quoted>[^`\n]{1,500})`"
    r"|(?<![\w/])(?P<bare>make (?:test|check)[\w-]*|python3? -m (?:pytest|unittest)|pytest|ctest"
    r"|(?:cargo|go|meson|fpm|npm) test|(?:python3? |(?:ba)?sh |\./)[\w/.-]*\.(?:py|sh))(?![\w-])"
    r"|\b(?:test_\w+(?:\.\w+)?|test suite|tests?|checks?)\b"
)
_TESTLIKE = r"(?i)(?<![a-z])(?:(?:py|c|unit|run|doc)?test|check(?![a-z]))"
_BUILD = r"(?:make|ninja)(?: all| -j ?\d*)*|cmake --build \S+|(?:cargo|fpm|go) build"
_SIDE_EFFECTS = (
    r"\b(?:(?:un)?install|deploy|publish|upload|release|push|git|ssh|curl|sudo|sbatch|scancel)\b"
)
_CLEANUP = r"\b(?:\w*clean|rm)\b"

# The words before a subject.
_MODAL = (
    r"(?:must|should|shall|has to|have to|needs? to|ought to) (?:(?:also|still|all|now|then) )*"
)
_SO_THAT = r"\b(?:so|until|such that|ensure|make sure|make|get)\b(?:\W+\w+){0,3}\W*$"
_TO_RUN = (
    r"(?:^\W*|\b(?:then|and|please|afterwards),? )"
    r"(?:run|(?:check|verify|test|confirm)(?: \w+){0,3} (?:with|using|by running|via))\W*$"
)
_FIX_FAILING = r"\b(?:fix|mend|repair)(?: \w+){0,2} (?:failing|broken)(?: \w+)?\W*$"
_REPORTED = (
    r"(?<!so )(?<!such )(?<!ensure )(?<!sure )\bthat\W*$|\b(?:i|we)(?:['’]ll| will| can)\b(?!['’]t)"
)
_NEGATED = r"(?:\b(?:not|never|no need to)|n['’]t)(?: \w+){0,2}\W*$"
# The words after it. "Pass" with an object is the passing of an argument.
_CLAUSE_END = (
    r"(?=\s*(?:[^\w\s`$-]|$|(?:again|now|too|after|before|when|once|with|without|on|in|and|at|as"
    r"|for|afterwards|cleanly)\b))"
)
_PASS = r"(?:pass(?:es|ing)?|(?:be|is|are|stays?|go(?:es)?) green|exits? (?:with )?(?:0|zero))\b"
_WORK = r"(?:succeeds?|works?)\b"
_FAILS = r"\W*(?:\w+ ){0,3}?(?:fail|broken)"

# Of the whole task.
_PROHIBITION = (
    r"\b(?:do not|don['’]?t|never|no need to|without|avoid|(?:must|should|can) ?not|can['’]t)"
)
_NO_RUNNING = (
    rf"{_PROHIBITION},? (?:(?:\w+,? ){{0,3}}(?:run|running|execut\w+)|test(?:ing)?)\b"
    r"|(?<!not )(?<!['’]t )(?<!never )\bskip (?:the |all )?(?:test|check)"
    r"|^\W*no (?:tests|testing)\b"
)
_CHANGING = r"(?:edit|chang|modif|touch|writ|alter|fix)\w*"
_NO_CHANGING = rf"{_PROHIBITION} {_CHANGING} (?:any\w*|it|files|the code)\b(?! else| other)"
_FIX_REQUEST = r"(?:^|[.!?:,;]\s+|\band |\byou )(?:please )?(?:fix|mend|repair)\b"
_QUESTION = r"^\W*(?!(?:can|could|would|will) you\b).*\?\s*$"
_EXPLANATION_REQUEST = r"^\W*(?:tell me|explain|describe)\b"


class NamedCheck(Record, frozen=True):
    """The check that a task asks for, or `forbidden`. No `command` means the project's own test."""

    command: str | None = None
    must_pass: bool = False
    forbidden: bool = False


def find_named_check(task: str, root: Path) -> NamedCheck:
    """Find the check that a task names. A command that it only mentions is none."""
    sentences = _sentences(task)
    text = "\n".join(sentences).lower()
    wants_fix = bool(re.search(_FIX_REQUEST, text, re.MULTILINE))
    bans = [each for each in sentences if re.search(_NO_RUNNING, each.lower())]
    named = [check for each in sentences for check in _checks_in(each, root, wants_fix=wants_fix)]
    commands = [
        check
        for check in sorted(named, key=lambda check: (not check.must_pass, not _runs_tests(check)))
        if check.command and not any(check.command in ban for ban in bans)
    ]
    if bans and not commands:
        return NamedCheck(forbidden=True)
    must_pass = any(check.must_pass for check in named) and not re.search(_NO_CHANGING, text)
    return NamedCheck(commands[0].command if commands else None, must_pass)


def is_change_forbidden(task: str, path: str) -> bool:
    """Tell whether a task says to leave a file alone."""
    name = re.escape(Path(path).name.lower())
    pattern = rf"{_PROHIBITION} {_CHANGING}[^.;\n]{{0,{_NEARBY}}}{name}|leave \W?\S*{name}"
    return bool(re.search(pattern, "\n".join(_sentences(task)).lower()))


def _sentences(task: str) -> list[str]:
    """Split a task into sentences. Fenced text is dropped, unless it is one line after "pass:"."""
    text = task if len(task) <= 2 * _MAX_CHARS else f"{task[:_MAX_CHARS]}\n{task[-_MAX_CHARS:]}"
    text = re.sub(r"(?<=pass:)\s*```\w*\r?\n([^`\r\n]+)\r?\n```", r" `\1`", text)
    lines = re.sub(r"(?s)```.*?```", "", text).splitlines()
    pattern = r"(?:`[^`]*`|[^.!?]|[.!?](?=\S))+[.!?]?"  # a full stop in backticks ends nothing
    return [sentence[:1_000] for line in lines for sentence in re.findall(pattern, line)]


def _checks_in(sentence: str, root: Path, *, wants_fix: bool) -> list[NamedCheck]:
    """Return the checks that a sentence names.

    If the task `wants_fix`, a failing test must pass.
    """
    lower = sentence.lower()
    wants_explanation = re.search(_QUESTION, lower) or re.search(_EXPLANATION_REQUEST, lower)
    checks = []
    for found in re.finditer(_SUBJECT, sentence, re.IGNORECASE):
        before, after = lower[: found.start()][-_NEARBY:], lower[found.end() :]
        given = (found["quoted"] or found["bare"] or "").strip()
        is_test = not given or bool(re.search(_TESTLIKE, re.sub(r"\s-\S+", "", given)))
        has_side_effects = re.search(_SIDE_EFFECTS, given) or (
            re.search(_CLEANUP, given) and not is_test
        )
        if has_side_effects or re.search(_REPORTED, before) or re.search(_NEGATED, before):
            continue
        is_failing = is_test and bool(re.match(_FAILS, after) or re.search(_FIX_FAILING, before))
        outcome = f"{_PASS}|{_WORK}" if is_test or re.fullmatch(_BUILD, given) else _PASS
        is_demanded = not wants_explanation and _is_demanded(before, after, f"(?:{outcome})")
        must_pass = is_demanded or (wants_fix and is_failing)
        is_whole = found["quoted"] or is_demanded or is_failing or re.match(_CLAUSE_END, after)
        command = given if is_whole and _is_command(given, root) else None
        is_asked_for = is_test and not wants_explanation and re.search(_TO_RUN, before)
        if (must_pass and (is_test or command)) or (is_asked_for and command):
            checks.append(NamedCheck(command, must_pass))
    return checks


def _runs_tests(check: NamedCheck) -> bool:
    return bool(re.search(_TESTLIKE, check.command or ""))


def _is_demanded(before: str, after: str, outcome: str) -> bool:
    """Tell whether the words round a subject demand an outcome of it."""
    if re.search(rf"\b{_MODAL}{outcome}(?: the| all)?\W*$", before):
        return True
    filler = r"\W*(?:(?:command|still|all|to|again) )*"
    follows = re.match(rf"{filler}(?P<modal>{_MODAL})?{outcome}{_CLAUSE_END}", after)
    return bool(follows and (follows["modal"] or re.search(_SO_THAT, before)))


def _is_command(text: str, root: Path) -> bool:
    """Tell a command from the name of a test or a function, by whether its program exists."""
    import shutil  # which loads three compression libraries

    words = [word for word in text.split() if not re.match(r"\w+=", word)]
    if not words or words == ["test"] or "\0" in text:
        return False
    if "/" in words[0]:
        return os.path.isfile(root / words[0]) and os.access(root / words[0], os.X_OK)  # noqa: PTH113
    return words[0] in ("cd", "source", "module") or bool(shutil.which(words[0]))
