"""The errors that pyflakes finds in Python. It runs in this process, and executes nothing."""

import ast
import re
import warnings

from pyflakes import messages
from pyflakes.checker import Checker

from quire.project.compilers.faults import Fault, gist, line_at, on_changed_lines

# Each of these raises an exception when its line runs. The rest are matters of style.
_ERRORS = (
    messages.UndefinedName,
    messages.UndefinedLocal,
    messages.PercentFormatMissingArgument,
    messages.PercentFormatPositionalCountMismatch,
    messages.StringDotFormatMissingArgument,
)
# From gettext, IPython, Snakemake, Sphinx and later versions of Python.
_SUPPLIED = "_ display get_ipython snakemake tags PythonFinalizationError ImportCycleError"
_MAKES_NAMES = re.compile(
    r"\b(?:globals|locals|vars)\(\)(?:\.update|\.setdefault|\[.*\] *=[^=])|(?<![\w.])exec\("
    r"|\bbuiltins\.\w+ *=[^=]|\bsetattr\((?:builtins|sys\.modules)"
)
_EXCUSED = re.compile(r"#.*\b(?:noqa|type: *ignore|undefined-variable)", re.IGNORECASE)


def new_python_faults(name: str, before: str, after: str) -> list[Fault]:
    """Return the errors that `after` has and `before` had not."""
    if not (faults := _faults(name, after)):
        return []
    if (old := _faults(name, before)) is None:
        return on_changed_lines(faults, [], before, after)
    known = {gist(message) for _, message in old}
    return [fault for fault in faults if gist(fault[1]) not in known]


def _faults(name: str, text: str) -> list[Fault] | None:
    """Return the first place of each error, or None if nothing can be known of this text."""
    if _MAKES_NAMES.search(text):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            found = Checker(tree, name, builtins=_SUPPLIED.split(), withDoctest=False).messages
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    errors = sorted((each for each in found if isinstance(each, _ERRORS)), key=lambda e: e.lineno)
    # A string in an annotation need not be a type, as in `Float[Array, "batch"]`.
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} if errors else set()
    first: dict[str, int] = {}
    for each in errors:
        is_quoted = isinstance(each, messages.UndefinedName) and names.isdisjoint(each.message_args)
        if not (is_quoted or _EXCUSED.search(line_at(text, each.lineno))):
            first.setdefault(each.message % each.message_args, each.lineno)
    return [(number, message) for message, number in first.items()]
