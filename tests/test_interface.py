"""Every name that a program may rely on. `fixtures/interface.txt` may gain lines, and lose none.

With QUIRE_TEST_RECORD=1, which `make docs` sets, new names are added to that file.
"""

import inspect
import json
import os
from typing import get_args

import click
import msgspec
import pytest
from support.folders import FIXTURES
from support.references import every_command, every_field
from support.rig import json_lines
from support.server import calls
from support.workers import makes, serve_dispatcher

import quire
from quire import testing
from quire.chat.registry import commands
from quire.settings.schema import Settings

PROMISES = FIXTURES / "interface.txt"

REPORTS = [
    *("agents", "approvals", "auth list", "components list", "config", "context index"),
    *("context working-set", "diff", "evidence build --run RUN", "evidence list", "fleet list"),
    *("fleet status", "fleet drain", "fleet resume", "extensions list", "mcp list", "memory list"),
    *("paths", "receipt list", "receipt show RUN", "receipt verify RUN", "session list"),
    *("session show", "skills list", "skills inspect slurm-jobs", "targets", "trace runs"),
    *("trace phases RUN", "trace procs RUN", "usage report", "undo", "redo", "commit -am Add"),
]
# Beneath these, keys are data, or depend on what the machine has.
OPAQUE = {
    "arguments",
    "calls",
    "details",
    "hashes",
    "languages",
    "parameters",
    "statuses",
    "subjects",
}


def assert_kept(kind, names):
    present = {f"{kind} {name}" for name in names}
    every = set(PROMISES.read_text().splitlines())
    promised = {line for line in every if line.startswith(f"{kind} ")}
    assert sorted(promised - present) == [], "These were promised."
    if os.environ.get("QUIRE_TEST_RECORD"):
        PROMISES.write_text("\n".join(sorted(every | present)) + "\n")
    else:
        assert sorted(present - promised) == [], "To promise these too, run `make docs`."


def keys_in(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in OPAQUE:
                yield from keys_in(item, f"{path}.{key}")


def members_of(name, value):
    yield name
    if value is quire.Tool:  # only a type to annotate with
        return
    if inspect.isclass(value) and issubclass(value, msgspec.Struct):
        for at, field in enumerate(value.__struct_fields__):
            yield f"{name}.{field} at {at}"
    elif inspect.isclass(value):
        for own, member in vars(value).items():
            if not own.startswith("_") and own != "services":
                yield from members_of(f"{name}.{own}", member)
    elif inspect.isfunction(value):
        for at, each in enumerate(inspect.signature(value).parameters.values()):
            place = "" if each.kind is each.KEYWORD_ONLY else f" at {at}"
            yield f"{name}({each.name}){place}"


def test_commands_and_flags():
    def names():
        for words, command in every_command():
            yield (name := " ".join(["quire", *words]))
            for option in (each for each in command.params if isinstance(each, click.Option)):
                yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))

    assert_kept("command", names())


def test_slash_commands():
    assert_kept("slash", commands())


def test_settings():
    assert_kept("setting", (key for key, *_ in every_field(msgspec.inspect.type_info(Settings))))


def test_the_python_api():
    names = [
        member
        for module in (quire, quire.events, testing)
        for name in module.__all__
        for member in members_of(f"{module.__name__}.{name}", getattr(module, name))
    ]
    assert_kept("python", names)
    assert {each.__name__ for each in get_args(quire.events.Event)} <= set(quire.events.__all__)


async def test_tools(rig):
    rig.serve()
    async with rig.open(attended=True) as session:
        tools = session.services.tools.values()
    schemas = {tool.name: json.loads(tool.manual.rpartition("Parameters: ")[2]) for tool in tools}
    assert_kept("tool", (f"{tool}({name})" for tool, schema in schemas.items() for name in schema))


@pytest.mark.system
def test_json_output(rig):
    rig.commit({"Makefile": "test:\n\tsleep 0.5; test -f a\n"})
    main = [calls("dispatch", task="MAKE", agent="coder"), calls("verify", check="test")]
    serve_dispatcher(rig, main, {"MAKE": makes("a")})
    events = json_lines(rig.quire("run", "--json", "--autonomy", "full-auto", "Go.").stdout)
    names = {f"run {event['type']}{key}" for event in events for key in keys_in(event)}
    rig.git("add", "a")
    (run,) = (each["runId"] for each in rig.receipts if not each["worker"])
    for report in REPORTS:
        text = rig.quire(*report.replace("RUN", run).split(), "--json").stdout
        printed = json_lines(text) if report == "usage report" else json.loads(text)
        names |= {f"{report} {key}" for key in keys_in(printed)}
    assert_kept("json", names)
