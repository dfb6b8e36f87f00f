"""The paths that an invocation names, and what it would do to them. The sandbox covers the rest."""

from collections.abc import Iterator

from quire.safety.hazards import with_subcommand
from quire.safety.invocations import SEARCHERS, Invocation, join_globs, short_options
from quire.safety.paths import Operation
from quire.safety.shell import Word, is_device, literal_word

_DELETERS = frozenset({"rm", "rmdir", "unlink", "git:rm"})
_WRITERS = frozenset({"tee", "touch", "mkdir", "truncate", "chmod", "chown", "chgrp"})
_COPIERS = frozenset({"cp", "install", "ln", "rsync"})
_MOVERS = frozenset({"mv", "git:mv"})
# Their first operand is a mode, an owner, a pattern or a script, unless -e or -f gives that.
_FIRST_IS_NO_PATH = frozenset({"chmod", "chown", "chgrp", "sed", "perl", "awk", "jq", *SEARCHERS})
_NAME_ONLY_PROGRAMS = frozenset({"echo", "printf", "ls", "test", "[", "git:check-ignore"})
# Options whose value is a file to read or write.
_FILE_OPTIONS = {
    **dict.fromkeys(("git:commit", "git:tag", "git:merge"), "Ft"),
    **dict.fromkeys(("cp", "mv", "ln", "install"), "t"),
    "sort": "oT",
}
_LONG_OPTIONS_WITH_VALUE = (
    "--exclude", "--exclude-dir", "--include", "--glob", "--message", "--expression"
)  # fmt: skip


def file_accesses(invocation: Invocation) -> Iterator[tuple[Operation, str | None]]:
    """Yield each operation with a glob relative to the line's start, or None for an unknown path.

    Any word may be a file to read.
    """
    named = with_subcommand(invocation)
    for each in invocation.part.redirects:
        if not is_device(each.target.text):
            pattern = join_globs(invocation.folder, each.target.pattern)
            yield "write" if each.writes else "read", pattern
    for operation, word in () if invocation.wraps else _accessed_words(named):
        if word.text and not is_device(word.text):
            yield operation, join_globs(named.folder, word.pattern)
    if named.name in _DELETERS and {"xargs", "find", "parallel"}.intersection(invocation.wrappers):
        yield "delete", None


def _accessed_words(invocation: Invocation) -> list[tuple[Operation, Word]]:
    name = invocation.name
    operands = _operands(invocation)
    only_unstages = name == "git:rm" and invocation.has_option("", "--cached")
    if name in _NAME_ONLY_PROGRAMS or only_unstages or _is_probe(invocation):
        return []
    in_place = name in ("sed", "perl") and invocation.has_option("i", "--in-place")
    written: list[Word] = []
    if in_place or name in _WRITERS:
        written = operands
    elif name in _COPIERS | _MOVERS and len(operands) > 1 and not invocation.has_option("t"):
        written = operands[-1:]
    elif name == "dd":
        written = [literal_word(word.text[3:]) for word in operands if word.text.startswith("of=")]
    deleted = operands if name in _DELETERS else operands[:-1] if name in _MOVERS else []
    # As in `--env-file=.env` and `HEAD:.env`.
    values = [
        literal_word(word.text.rpartition(mark)[2])
        for word in (*operands, *(w for w in invocation.part.words if w.text.startswith("--")))
        for mark in "=:"
        if mark in word.text and word.value and not word.text.startswith(_LONG_OPTIONS_WITH_VALUE)
    ]
    by_operation: dict[Operation, list[Word]] = {
        # What is moved to a place that is not known is still there, and undo covers it.
        "delete": [word for word in deleted if word.pattern or name in _DELETERS],
        "write": written,
        # A glob that happens to fit a secret is no reason to refuse: the sandbox hides it.
        "read": [w for w in (*operands, *values) if not w.text.rpartition("/")[2].startswith("*")],
    }
    return [(operation, word) for operation, words in by_operation.items() for word in words]


def _operands(invocation: Invocation) -> list[Word]:
    name = invocation.name
    operands = []
    has_script = False
    words = iter(invocation.part.words[1:])
    for word in words:
        text = word.text
        if not text.startswith("-"):
            if text:
                operands.append(word)  # BSD sed takes an empty word after -i
        elif text in _LONG_OPTIONS_WITH_VALUE:
            next(words, None)
            has_script |= text == "--expression"
        elif (options := short_options(name, text)).valued:
            has_script |= options.valued in "eEf"
            if options.takes_next and options.valued not in _FILE_OPTIONS.get(name, ""):
                next(words, None)
    if name == "find":
        return operands[:1]
    return operands[1:] if name in _FIRST_IS_NO_PATH and not has_script else operands


def _is_probe(invocation: Invocation) -> bool:
    """Recognise `grep -sq "^NAME=" FILE`, which tells only whether a variable is set."""
    match invocation.texts:
        case ["grep", "-sq" | "-qs" | "-q", pattern, _]:
            return pattern[:1] + pattern[-1:] == "^=" and pattern[1:-1].isidentifier()
        case _:
            return False
