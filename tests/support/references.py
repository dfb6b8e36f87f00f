"""The references that are drawn from the code. As a program, it writes them into docs/."""

import json

import click
import msgspec
from msgspec import inspect

from quire.cli.main import quire
from quire.settings.inert import is_inert
from quire.settings.schema import Settings
from support.folders import ROOT

DOCS = ROOT / "docs"

_WRITTEN = "`make docs` writes this page."
_WORDS = {
    inspect.StrType: "text",
    inspect.IntType: "whole number",
    inspect.FloatType: "number",
    inspect.BoolType: "true, false",
    inspect.DictType: "mapping",
    inspect.ListType: "list",
    inspect.AnyType: "any",
}


def every_command(command=quire, *names):
    yield names, command
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from every_command(command.get_command(None, name), *names, name)


def every_field(kind, path=""):
    """Yield the dotted key, the type and the field of each value that a record can hold."""
    for field in kind.fields:
        yield from _within(field.type, f"{path}{field.encode_name}", field)


def commands_page():
    parts = [f"# Every command\n\nThis is what `--help` prints. {_WRITTEN}"]
    for names, command in (each for each in every_command() if not each[1].hidden):
        context = click.Context(
            command, info_name=(name := " ".join(["quire", *names])), terminal_width=100
        )
        lines = command.get_help(context).partition("\nCommands:")[0].splitlines()
        text = "\n".join(line.rstrip() for line in lines if not line.startswith("  --help "))
        parts.append(f"## {name}\n\n```\n{text.rstrip().removesuffix('Options:').rstrip()}\n```")
    return "\n\n".join(parts) + "\n"


def settings_page():
    fields = every_field(inspect.type_info(Settings))
    used = (each for each in fields if not is_inert(each[0].replace("[]", "")))
    rows = (f"| `{key}` | {_worded(kind)} | {_default(field)} |" for key, kind, field in used)
    opening = f"# Every setting\n\n[Settings](settings.md) says what they mean. {_WRITTEN}\n"
    return "\n".join([opening, "| Key | Takes | Default |", "|---|---|---|", *rows, ""])


PAGES = {"every-command.md": commands_page, "every-setting.md": settings_page}


def _within(kind, key, field):
    inner = {
        inspect.UnionType: lambda: [(each, key) for each in kind.types],
        inspect.ListType: lambda: [(kind.item_type, f"{key}[]")],
        inspect.VarTupleType: lambda: [(kind.item_type, f"{key}[]")],
        inspect.DictType: lambda: [(kind.value_type, f"{key}.NAME")],
    }.get(type(kind), lambda: [(kind, key)])()
    records = [(each, at) for each, at in inner if isinstance(each, inspect.StructType)]
    for each, at in records:
        yield from every_field(each, f"{at}.")
    if not records:
        yield key, kind, field


def _worded(kind):
    if isinstance(kind, inspect.UnionType):
        return ", ".join(_worded(t) for t in kind.types if not isinstance(t, inspect.NoneType))
    if isinstance(kind, inspect.LiteralType):
        return ", ".join(f"`{value}`" for value in kind.values)
    return _WORDS[type(kind)]


def _default(field):
    if field.required:
        return "required"
    return (
        ""
        if field.default in (None, msgspec.NODEFAULT)
        else f"`{json.dumps(field.default)}`".replace('"', "")
    )


if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page())
