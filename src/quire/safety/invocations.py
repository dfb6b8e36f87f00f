"""The programs that a command line starts, seen through wrappers, shells and `cd`."""

import re
from collections.abc import Iterator
from functools import lru_cache
from posixpath import basename, join

from msgspec.structs import replace

from quire.core.records import Record
from quire.safety.shell import SimpleCommand, Word, is_device, parse_script

SEARCHERS = ("grep", "egrep", "rg", "git:grep")

# Letters whose value is the rest of the word, or else the next word.
_OPTIONS_WITH_VALUE = {
    **dict.fromkeys(SEARCHERS, "ABCefmgtT"),
    **dict.fromkeys(("git:stash", "mkdir"), "m"),
    **dict.fromkeys(("git:cherry-pick", "git:revert"), "mX"),
    **dict.fromkeys(("cp", "mv", "ln"), "St"),
    **dict.fromkeys(("python", "python3"), "cmWX"),
    "git:branch": "u",
    "git:checkout": "bB",
    "git:clean": "e",
    "git:commit": "mFcCt",
    "git:log": "SG",
    "git:merge": "mFsX",
    "git:pull": "sX",
    "git:push": "o",
    "git:rebase": "sXx",
    "git:restore": "s",
    "git:switch": "cC",
    "git:tag": "mFu",
    "awk": "Fvf",
    "install": "mogSt",
    "killall": "osuy",
    "perl": "eEI",
    "pkill": "FgGPstuU",
    "sed": "ef",
    "sort": "kotST",
    "touch": "rdt",
    "truncate": "sr",
}
# Letters whose value, if they have one, is the rest of the word.
_OPTIONS_WITH_SUFFIX = {"git:commit": "Su", "sed": "i", "perl": "iMmFx"}
_SIGNAL = re.compile(
    r"(?i)-(SIG)?(HUP|INT|QUIT|ILL|TRAP|ABRT|BUS|FPE|KILL|USR[12]|SEGV|PIPE|ALRM|TERM|CHLD|CONT"
    r"|STOP|TSTP|TTIN|TTOU|URG|XCPU|XFSZ|VTALRM|PROF|WINCH|IO|POLL|PWR|SYS|INFO|RTM(IN|AX).*)"
)

MAX_NESTING = 8
MAX_INVOCATIONS = 2_000
SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh"})
_HARMLESS = frozenset(
    {"env", "time", "timeout", "nice", "nohup", "stdbuf", "command", "builtin", "exec"}
)

_WRAPPERS = _HARMLESS | {
    "sudo", "doas", "xargs", "setsid", "ionice", "taskset", "numactl", "watch", "flock",
    "busybox", "mpirun", "mpiexec", "srun", "salloc", "valgrind", "parallel",
}  # fmt: skip
# A wrapper's options may take values, so these are looked for in all of its words.
_WATCHED = frozenset({*SHELLS, *_WRAPPERS, "rm", "git", "find", "dd", "shred", "sbatch", "scancel"})
_NOT_A_PROGRAM = re.compile(r"-.*|\w+=.*|[\d.,-]+[smhd]?", re.DOTALL)


class ShortOptions(Record, frozen=True):
    """A cluster of short options. `valued` is the last of the `letters`, if it needs a value."""

    letters: str = ""
    valued: str = ""
    takes_next: bool = False


def short_options(program: str, text: str) -> ShortOptions:
    """Parse a cluster of short options, such as `-am`, which ends where a value begins."""
    cluster = re.match(r"-(\w+)", text)
    if not cluster or (program in ("pkill", "killall") and _SIGNAL.fullmatch(text)):
        return ShortOptions()
    for end, letter in enumerate(cluster[1], start=2):
        if letter in _OPTIONS_WITH_VALUE.get(program, ""):
            return ShortOptions(text[1:end], letter, takes_next=end == len(text))
        if letter in _OPTIONS_WITH_SUFFIX.get(program, ""):
            return ShortOptions(text[1:end])
    return ShortOptions(cluster[1])


class Invocation(Record, frozen=True):
    """One run of a program. `folder` is a glob relative to where the line starts, or None."""

    part: SimpleCommand
    folder: str | None
    wrappers: tuple[str, ...] = ()
    """The wrappers and shells that start it."""
    wraps: bool = False
    """It only starts the invocations that follow it."""

    @property
    def name(self) -> str:
        return basename(self.part.words[0].text) if self.part.words else ""

    @property
    def texts(self) -> list[str]:
        """The program's name, without its folder, and its arguments."""
        return [self.name, *(word.text for word in self.part.words[1:])]

    @property
    def operands(self) -> list[Word]:
        return [word for word in self.part.words[1:] if not word.text.startswith("-")]

    @property
    def has_output_file(self) -> bool:
        """Whether it redirects output into a file."""
        return any(each.writes and not is_device(each.target.text) for each in self.part.redirects)

    def has_option(self, letters: str, *names: str) -> bool:
        """Tell whether one of these short options is given, or one of the long ones."""
        arguments = iter(self.texts[1:])
        for text in arguments:
            if text == "--":
                break
            options = short_options(self.name, text)
            given = text.partition("=")[0]
            # A long option may be cut short.
            is_named = text.startswith("--") and any(name.startswith(given) for name in names)
            if is_named or set(options.letters) & set(letters):
                return True
            if options.takes_next:
                next(arguments, None)
        return False


class CommandLine(Record, frozen=True):
    """A whole command line. If there is any uncertainty, it may do more than it shows."""

    invocations: tuple[Invocation, ...]
    uncertainty: str | None
    is_linear: bool


@lru_cache(maxsize=16)
def parse_command_line(command: str) -> CommandLine:
    """Parse a command line into the invocations that it would start."""
    reader = _InvocationReader()
    found: list[Invocation] = []
    for invocation in reader.script(command, Invocation(SimpleCommand(), ".")):
        if len(found) == MAX_INVOCATIONS:
            return CommandLine(tuple(found), f"it has over {MAX_INVOCATIONS:,} parts", False)
        found.append(invocation)
    return CommandLine(tuple(found), reader.uncertainty, reader.is_linear)


class _InvocationReader:
    def __init__(self) -> None:
        self.uncertainty: str | None = None
        self.is_linear = True

    def script(self, command: str, shell: Invocation) -> Iterator[Invocation]:
        script = parse_script(command)
        folders: dict[tuple[int, ...], str | None] = {(): shell.folder}
        earlier: list[str | None] = []
        self.uncertainty = self.uncertainty or script.uncertainty
        self.is_linear &= script.is_linear
        for at, part in enumerate(script.parts):
            after = part.after if at else shell.part.after
            nested = replace(part, within=part.within or shell.part.within, after=after)
            scopes = (part.subshells[:n] for n in reversed(range(len(part.subshells) + 1)))
            folder = next(folders[scope] for scope in scopes if scope in folders)
            invocation = Invocation(nested, folder, shell.wrappers)
            yield from self._unwrap(invocation)
            if invocation.name == "popd" or invocation.texts == ["cd", "-"]:
                folders[part.subshells] = earlier.pop() if earlier else None
            elif invocation.name in ("cd", "pushd"):
                earlier.append(folder)
                target = invocation.operands[0].pattern if invocation.operands else "~"
                folders[part.subshells] = join_globs(folder, target)

    def _unwrap(self, outer: Invocation) -> Iterator[Invocation]:
        part = outer.part
        under = (*outer.wrappers, outer.name)
        if part.words and part.words[0].pattern is None and "/" not in part.words[0].text:
            self.uncertainty = f"only the shell can tell which program `{part.words[0].text}` is"
        if len(outer.wrappers) > MAX_NESTING:
            self.uncertainty = f"it nests over {MAX_NESTING} shells and wrappers"
        elif (text := self._inline_script(outer)) is not None:
            yield replace(outer, wraps=_is_harmless(outer))
            yield from self.script(text, replace(outer, wrappers=under))
        else:
            starts = _command_starts(outer)
            yield replace(outer, wraps=bool(starts) and _is_harmless(outer))
            for start in starts:
                before = (word.text.partition("=") for word in part.words[:start])
                assigns = tuple((n, v) for n, sign, v in before if sign and n.isidentifier())
                inner = replace(part, words=part.words[start:], assigns=assigns, redirects=())
                yield from self._unwrap(Invocation(inner, outer.folder, under))

    def _inline_script(self, invocation: Invocation) -> str | None:
        """Return the text that a shell is given to run."""
        part = invocation.part
        words = list(invocation.part.words[1:])
        if invocation.name in SHELLS:
            flags = [at for at, w in enumerate(words) if re.fullmatch(r"-\w*c\w*", w.text)]
            if flags:
                words = [w for w in words[flags[0] + 1 :] if not w.text.startswith("-")][:1]
            elif invocation.operands and not invocation.has_option("s"):
                return None  # a script in a file is a program like any other
            else:
                if part.piped:
                    self.uncertainty = "a shell reads its commands from a pipe"
                return part.here or None
        elif invocation.name != "eval":
            return None
        if any(word.pattern is None for word in words):
            self.uncertainty = f"`{invocation.name}` runs text that is made on the spot"
        return " ".join(word.text for word in words)


def join_globs(folder: str | None, pattern: str | None) -> str | None:
    """Join two globs, either of which may be unknown."""
    if pattern is None or pattern.startswith(("/", "~")):
        return pattern
    return None if folder is None else join(folder, pattern)


def _is_harmless(wrapper: Invocation) -> bool:
    """Tell whether a wrapper only starts a program. One given by an unusual path may do more."""
    is_usual = wrapper.part.words[0].text.removeprefix("/usr").removeprefix("/bin/") == wrapper.name
    return is_usual and wrapper.name in _HARMLESS | SHELLS | {"eval"}


def _command_starts(invocation: Invocation) -> list[int]:
    """Return where in its words a wrapper's command may start."""
    texts = invocation.texts
    if invocation.name == "find":
        return [at + 1 for at, t in enumerate(texts[:-1]) if t in ("-exec", "-execdir", "-ok")]
    if invocation.name not in _WRAPPERS or (
        invocation.name == "command" and invocation.has_option("vV")
    ):
        return []
    plain = [at for at, text in enumerate(texts) if at and not _NOT_A_PROGRAM.fullmatch(text)]
    words = invocation.part.words
    takes_value = invocation.name == "timeout"
    has_value = plain[1:] and (takes_value or texts[plain[0] - 1].startswith("-"))
    if has_value and words[plain[0]].pattern is None:
        del plain[0]  # as in `mpirun -np $N ./solver`
    watched = [at for at in plain if basename(texts[at]) in _WATCHED]
    follows_option = bool(plain) and texts[plain[0] - 1].startswith("-")
    return sorted({*plain[:1], *watched[:follows_option]})
