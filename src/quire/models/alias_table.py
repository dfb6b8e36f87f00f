"""The names that other agents give to Quire's tools and their parameters.

Names here are folded: in lower case, and without underscores.
"""

from typing import Any

from quire.core.records import Record
from quire.core.text import fold_name


class Aliases(Record, frozen=True):
    """The other names of one tool and of each of its parameters, separated by spaces.

    `ignored` lists parameters that do not change what a call does. `defaults` gives, for a
    parameter that Quire lacks, the one value that asks for what Quire does anyway.
    """

    names: str
    parameters: dict[str, str]
    ignored: str = ""
    defaults: dict[str, Any] = {}


_FILE = "filepath absolutepath filename file targetfile"
_FOLDER = "dirpath directory dir folder directorypath"

IGNORED = "description explanation justification instruction securityrisk taskprogress"
"""Parameters that any tool may be sent for a person to read. They are dropped."""

TOOLS = {
    "read": Aliases(
        "readfile viewfile openfile",
        {"path": _FILE, "offset": "startline linestart"},
        ignored="linenumbers",
    ),
    "write": Aliases(
        "writefile writetofile createfile", {"path": _FILE, "content": "contents filetext text"}
    ),
    "edit": Aliases(
        "multiedit editfile replace strreplace replaceinfile",
        {"path": _FILE, "replace_all": "allowmultiple"},
    ),
    "apply_patch": Aliases(
        "",
        {
            "patch": "input patchtext patchcontent diff content text command cmd",
            "cwd": f"workdir workingdirectory {_FOLDER}",
        },
        ignored=f"path {_FILE}",
    ),
    "bash": Aliases(
        "shell shellcommand execcommand runshellcommand executecommand executebash runcommand "
        "container.exec localshell exec",
        {
            "command": "cmd",
            "cwd": f"workdir workingdirectory {_FOLDER}",
            "background": "runinbackground isbackground",
            "unsandboxed": "dangerouslydisablesandbox withescalatedpermissions",
        },
        ignored="requiresapproval yieldtimems maxoutputtokens",
        defaults={
            "isinput": False,
            "tty": False,
            "login": False,
            "sandboxpermissions": "use_default",
        },
    ),
    "grep": Aliases(
        "searchfilecontent grepsearch searchfiles searchcode",
        {
            "pattern": "regex query",
            "path": f"{_FOLDER} {_FILE}",
            "glob": "include includepattern filepattern",
            "mode": "outputmode",
            "ignore_case": "-i caseinsensitive",
            "literal": "fixedstrings",
            "context": "-c",
            "limit": "headlimit maxresults",
        },
        ignored="-n",
        defaults={"multiline": False, "casesensitive": True},
    ),
    "find": Aliases("glob findfiles", {"pattern": "glob globpattern", "path": _FOLDER}),
    "ls": Aliases(
        "list listdir listdirectory listfiles printtree",
        {"path": _FOLDER, "depth": "maxdepth", "limit": "maxresults"},
        defaults={"recursive": False},
    ),
    "web_fetch": Aliases("fetch", {}, ignored="prompt"),
}

EDIT_TEXTS = {"oldText": "oldstring oldstr", "newText": "newstring newstr"}
EDIT_FIELDS = EDIT_TEXTS | {"replaceAll": "allowmultiple", "expectedReplacements": ""}

CHOICES = {("mode", "files_with_matches"): "files", ("format", "html"): "raw"}

EDITORS = ("strreplaceeditor", "strreplacebasededittool", "fileeditor")
EDITOR_COMMANDS = {"view": "read", "create": "write", "str_replace": "edit"}

MILLISECONDS_PER_TIMEOUT = {
    "Bash": 1,
    "shell": 1,
    "run_shell_command": 1,
    "execute_bash": 1000,
    "execute_command": 1000,
    "webfetch": 1000,
}
"""The unit of `timeout`, by the tool's unfolded name, because agents differ on `bash`."""

REPO_BROWSER_PREFIX = "repo_browser."
"""The prefix of gpt-oss's file tools."""

PYTHON_PARAMETERS = "code input script source"
"""The names of the one argument of gpt-oss's `python`."""

FREE_TEXT = {"apply_patch": "patch", "python": "code", "container.exec": "command"}
"""The tools that gpt-oss may send plain text in place of JSON, and the parameter that it is."""

ADVICE = {
    "browser.search": {
        "web_fetch": "Quire cannot search the web. Give web_fetch a URL that you know.",
        "grep": "To search the project, use grep.",
    },
    "browser.open": {
        "web_fetch": "Links have no numbers here. Give web_fetch the whole URL.",
        "read": "To open a file, use read.",
    },
    "browser.find": {
        "web_fetch": "No page stays open. web_fetch returns a page's text.",
        "grep": "To search files, use grep.",
    },
    "python": {"bash": "Run python3 through bash."},
}
"""For a tool with no counterpart, what to say of each tool that can take its place."""


def tools_named(name: str) -> list[str]:
    """Return Quire's tools that have this name or alias."""
    word = fold_name(name.removeprefix(REPO_BROWSER_PREFIX))
    return [
        tool for tool, aliases in TOOLS.items() if word in (fold_name(tool), *aliases.names.split())
    ]
