"""Effects: what a call would do to the world. Tools declare them and policy judges them."""

from typing import Literal

from quire.core.records import Record

Autonomy = Literal["read-only", "suggest", "auto-edit", "full-auto"]
"""How much may happen without asking, from least to most."""


class Reads(Record, frozen=True, tag="reads"):
    """The effect of looking at a file or folder without changing it."""

    path: str = "."


class Writes(Record, frozen=True, tag="writes"):
    """The effect of creating or changing one file, or with `deletes` of removing it."""

    path: str
    deletes: bool = False


class Runs(Record, frozen=True, tag="runs"):
    """The effect of running a shell command in the folder `path`.

    `unsandboxed` asks to leave the sandbox, while `folders` and `hosts` ask to write and connect to
    those from inside it. `routine` marks one of the project's own checks. It runs on the `node`, if
    one is named, and the files there that fit the globs in `outputs` are brought back.
    """

    command: str
    path: str = "."
    unsandboxed: bool = False
    routine: bool = False
    node: str | None = None
    folders: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    request: str = ""
    """What it takes of its node, in words, if the user must agree to that."""
    needs_bubblewrap: bool = False
    """It starts on its node only under bubblewrap, with no open network."""
    typed: str = ""
    """What is typed into it, if it is running already."""


class Fetches(Record, frozen=True, tag="fetches"):
    """The effect of a web request. One that `sends` carries more than an address.

    One that `is_given` holds nothing that the model wrote. Any other needs approval for its
    `hosts`, which the user has not named.
    """

    url: str
    sends: bool = False
    is_given: bool = False
    hosts: tuple[str, ...] = ()


class UsesSession(Record, frozen=True, tag="attends"):
    """The effect of using the session's jobs or asking its user. Others see what is `outward`."""

    outward: bool = False


class Delegates(Record, frozen=True, tag="delegates"):
    """The effect of starting workers by a `plan`.

    A `lone` worker, one that runs on this machine, needs no more approval than a build does.
    """

    plan: str
    digest: str
    lone: bool = False


class Calls(Record, frozen=True, tag="calls"):
    """The effect of using a `tool` of another program, which no sandbox confines."""

    tool: str


class Unknown(Record, frozen=True, tag="unknown"):
    """The effect of a tool that declares none, and so might do anything."""


Effect = Reads | Writes | Runs | Fetches | UsesSession | Delegates | Calls | Unknown


class Grant(Record, frozen=True):
    """A standing approval, which holds for more than one call.

    The `subject` of `command` and `outside` is the start of a command, to run in the sandbox or out
    of it. That of `line` is a whole command line, of `write` a file or the project, and of `tool`
    a tool's name. A `folder` or a `host` is opened to commands in the sandbox, and a `host` to
    `web_fetch` too.
    """

    kind: Literal["command", "outside", "line", "write", "tool", "folder", "host"]
    subject: str

    def __str__(self) -> str:
        return _GRANT_DESCRIPTIONS[self.kind].format(self.subject)


_GRANT_DESCRIPTIONS = {
    "command": "run `{} …`",
    "outside": "run `{} …` outside the sandbox",
    "line": "run exactly `{}`",
    "write": "change {}",
    "tool": "use {}",
    "folder": "write in {}",
    "host": "connect to {}",
}
