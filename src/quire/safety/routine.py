"""Recognising routine commands: those that only read, and those that build or test."""

import re

from quire.safety.hazards import with_subcommand
from quire.safety.invocations import Invocation, parse_command_line

# Each pattern is matched at the start of a program's name and arguments, joined by spaces.
_READERS = re.compile(
    r"(pwd|ls|cd|echo|printf|true|false|test|\[|cat|head|tail|wc|nl|cut|tr|grep|egrep|rg|sort|diff"
    r"|cmp|stat|file|du|df|which|command -v|basename|dirname|realpath|readlink|nproc|uname|whoami"
    r"|id|seq|date( -u)?( \+.*)?$|hostname$|pkg-config|n[cf]-config|set [-+]\w+( pipefail)?$"
    r"|git (status|diff|log|show|blame|grep|rev-parse|ls-files|describe)|find"
    r"|git branch( (--show-current|--list|-[arv]+))*$|sed -n [\d,$;p]+"
    r"|module (list|avail|show|spider))( |$)"
)
_TESTS = re.compile(
    r"(pytest|python[\d.]* -m (pytest|unittest)|ctest|(cargo|go|meson|fpm|mvn|gradlew?) test"
    r"|npm (test|run (test|lint|build|typecheck|check|ci)(:\S+)?)"
    r"|(g?make|ninja|cmake --build)( .*)? (test|check))( |$)"
)
_BUILDS = re.compile(
    r"(mkdir|g?make|ninja|cmake|meson (setup|compile|configure|introspect)|fpm build|go (build|vet)"
    r"|cargo (build|check|clippy)|module (load|unload|purge|swap|switch))( |$)"
)
_UNSAFE_READ_OPTIONS = re.compile(
    r"--(ou|ext-diff|textconv|pre(=|$)|compress-program|hostname-bin|open-files)"
    r"|-(O|exec|ok|delete|fprint|fls)"
)
# Words with which a build tool runs a text that it is given, or deletes.
_UNSAFE_BUILD_WORDS = re.compile(
    r"--?(basetemp|eval|exec|toolexec|vettool|script|runner|wrapper|install|build-and-test)"
    r"|SHELL=|-$|\w+=.*[;&|$`]"
)
_NOT_A_BUILD_TARGET = re.compile(
    r"(--target=)?((un)?install|deploy|publish|upload|(dist|real|maintainer-)clean)"
)
_SCRIPTING = {"cmake": ("-E", "-P"), "ctest": ("-S", "-D"), "make": ("-E",), "gmake": ("-E",)}
_TUNING = re.compile(
    r"(OMP|CTEST|LC|GFORTRAN)_\w+|\w+_NUM_THREADS|\w+_VISIBLE_DEVICES|CI|LANG|NO_COLOR|VERBOSE"
    r"|RUST_BACKTRACE|PYTHON(PATH|HASHSEED|WARNINGS)|CMAKE_BUILD_\w+|CC|CXX|FC|\w*FLAGS|[a-z_]+"
)
_COMPILERS = ("CC", "CXX", "FC")
_USUAL_COMPILER = re.compile(r"(s?ccache )?((/usr(/local)?)?/bin/)?[\w.+-]*( -[\w.,=+-]+)*")
_HISTORY_COMMANDS = {
    f"git:{name}"
    for name in ("stash", "checkout", "switch", "restore", "reset", "pull", "merge", "rebase")
} | {"git:cherry-pick", "git:revert", "git:am", "git:submodule", "git:clone", "git:bisect"}
_USUAL_PROGRAM = re.compile(r"(\./)?\.?venv/bin/[^/]+|\./gradlew|(/usr(/local)?)?/bin/[^/]+|[^/]+")


def is_read_only(invocation: Invocation) -> bool:
    """Tell whether a program reads and prints, and does no more."""
    if invocation.has_option({"sort": "o", "sed": "ief"}.get(invocation.name, "")):
        return False
    is_unsafe = any(map(_UNSAFE_READ_OPTIONS.match, invocation.texts))
    return _is_match(invocation, _READERS) and not is_unsafe


def is_build_or_test(invocation: Invocation) -> bool:
    """Tell whether a program is a known build or test tool, asked for its usual work."""
    name, *arguments = invocation.texts
    has_targets = name in ("make", "gmake", "ninja", "cmake", "meson")
    is_scripted = any(text.startswith(_SCRIPTING.get(name, ())) for text in arguments)
    if is_scripted or (has_targets and any(map(_NOT_A_BUILD_TARGET.match, arguments))):
        return False
    if any(_is_program_override(*text.split("=", 1)) for text in arguments if "=" in text):
        return False
    known = _is_match(invocation, _TESTS) or _is_match(invocation, _BUILDS)
    return known and not any(map(_UNSAFE_BUILD_WORDS.match, invocation.texts[1:]))


def is_only_tuning(invocation: Invocation) -> bool:
    """Tell whether the variables that an invocation sets leave the choice of programs alone."""
    assigns = invocation.part.assigns
    return all(_TUNING.fullmatch(n) and not _is_program_override(n, value) for n, value in assigns)


def _is_program_override(variable: str, value: str) -> bool:
    return variable in _COMPILERS and not _USUAL_COMPILER.fullmatch(value)


def _is_match(invocation: Invocation, pattern: re.Pattern[str]) -> bool:
    words = invocation.part.words
    is_usual = bool(words) and _USUAL_PROGRAM.fullmatch(words[0].text)
    return bool(is_usual and pattern.match(" ".join(invocation.texts)))


def is_history_checkout(command: str) -> bool:
    """Tell whether a line has git put content into the work tree that others may have written."""
    invocations = parse_command_line(command).invocations
    return any(with_subcommand(each).name in _HISTORY_COMMANDS for each in invocations)
