"""Calls in other agents' names and shapes are translated into Quire's."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import call_delta, calls, says, stream

from quire import events
from quire.core.messages import AssistantMessage, ToolCall
from quire.core.tool import tool
from quire.models.aliases import translate_calls

FILE = {"path": "a.txt"}
LINES = ("read", FILE | {"offset": 2, "limit": 2})
PAIR = {"old_string": "beta", "new_string": "b"}
EDIT = ("edit", FILE | {"edits": [{"oldText": "beta", "newText": "b"}]})
WRITE = ("write", {"path": "n", "content": "x"})
GREP = ("grep", {"pattern": "a", "glob": "*.txt"})
BLOCK = "------- SEARCH\nbeta\n=======\nb\n+++++++ REPLACE\n"


def bash(**more):
    return "bash", {"command": "true", **more}


def edit(**more):
    return "edit", EDIT[1] | more


# fmt: off
CASES = [
    ("Read", {"file_path": "a.txt", "offset": 2, "limit": 2}, LINES),
    ("read_file", {"absolute_path": "a.txt", "offset": 1, "limit": 2}, LINES),
    ("read_file", FILE | {"start_line": 2, "end_line": "3"}, LINES),
    ("read", {"filePath": "a.txt", "offset": 0}, ("read", FILE | {"offset": 1})),
    ("functions.read<|channel|>commentary", {"PATH": "a.txt"}, ("read", FILE)),
    ("str_replace_editor", FILE | {"command": "view", "view_range": [2, 3]}, LINES),
    ("str_replace_editor", {"command": "create", "path": "n", "file_text": "x"}, WRITE),
    ("str_replace_editor", FILE | {"command": "str_replace", "old_str": "beta", "new_str": "b"},
     EDIT),
    ("write_to_file", WRITE[1], WRITE),
    ("Edit", {"file_path": "a.txt", "replaceAll": False} | PAIR, edit(replace_all=False)),
    ("MultiEdit", FILE | {"edits": json.dumps([PAIR])}, EDIT),
    ("replace", FILE | PAIR | {"instruction": "Shorten", "expected_replacements": 1},
     edit(expected_replacements=1)),
    ("edit", FILE | {"oldText": "beta", "newText": "b"}, EDIT),
    ("replace_in_file", FILE | {"diff": BLOCK},
     ("edit", FILE | {"edits": [{"oldText": "beta\n", "newText": "b\n"}]})),
    ("Bash", {"command": "true", "timeout": 3000, "description": "Try"}, bash(timeout_ms=3000)),
    ("bash", {"command": "true", "timeout": 30}, bash(timeout_ms=30_000)),
    ("bash", {"command": "true", "timeout": "120000"}, bash(timeout_ms=120_000)),
    ("execute_bash", {"command": "true", "timeout": 7200, "is_input": "false"},
     bash(timeout_ms=7_200_000)),
    ("shell", {"command": ["bash", "-lc", "true"], "workdir": "."}, bash(cwd=".")),
    ("shell", {"command": ["echo", "a; b"]}, bash(command="echo 'a; b'")),
    ("exec_command", {"cmd": "true", "yield_time_ms": 10}, bash()),
    ("run_shell_command", {"command": "true", "is_background": False}, bash(background=False)),
    ("Grep", {"pattern": "a", "-i": True, "-n": True, "output_mode": "files_with_matches"},
     ("grep", {"pattern": "a", "ignore_case": True, "mode": "files"})),
    ("search_file_content", {"pattern": "a", "include": "*.txt"}, GREP),
    ("search_files", {"regex": "a", "file_pattern": "*.txt"}, GREP),
    ("Glob", {"pattern": "*"}, ("find", {"pattern": "*"})),
    ("list_directory", {"dir_path": "."}, ("ls", {"path": "."})),
    ("container.exec", {"cmd": ["bash", "-lc", "true"], "timeout": 10000}, bash(timeout_ms=10000)),
    ("container.exec<|channel|>analysis", {"command": '["true"]'}, bash()),
    ("bash", {"command": '[ "a" ]'}, bash(command='[ "a" ]')),
    ("repo_browser.open_file", FILE | {"line_start": 2, "line_end": 3, "line_numbers": True},
     LINES),
    ("repo_browser.print_tree", {"path": "", "depth": 3}, ("ls", {"path": ".", "depth": 3})),
    ("repo_browser.list_files", {"path": "/", "recursive": "true"},
     ("ls", {"path": ".", "depth": 99})),
    ("repo_browser.search", {"path": "", "query": "f(a[0]", "max_results": 20},
     ("grep", {"path": ".", "pattern": "f(a[0]", "limit": 20, "literal": True})),
    ("repo_browser.find", {"query": "alpha|beta"}, ("grep", {"pattern": "alpha|beta"})),
]
# fmt: on


async def run_call(rig, name, arguments, **options):
    rig.put({"a.txt": "alpha\nbeta\ngamma\n"})
    server = rig.serve(calls(name, **arguments), says("Done."))
    await rig.run(**options)
    (sent,) = server.last.messages[2]["tool_calls"]
    (ended,) = rig.seen(events.ToolEnded)
    return (sent["function"]["name"], json.loads(sent["function"]["arguments"])), ended.message


@pytest.mark.system
@pytest.mark.parametrize(("name", "arguments", "expected"), CASES)
async def test_another_agents_call_is_recorded_and_run_in_our_names(rig, name, arguments, expected):
    recorded, result = await run_call(rig, name, arguments)
    assert recorded == expected
    assert not result.is_error, result.text


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("browser.search", {"query": "beta", "topn": 3}, "cannot search the web"),
        ("browser.open", {"id": 3, "cursor": 0}, "Give web_fetch the whole URL"),
        ("browser.find", {"pattern": "beta"}, "use grep"),
        ("python", {}, "Run python3 through bash"),
        ("repo_browser.blame", FILE, "no tool `repo_browser.blame`"),
        ("replace", FILE | PAIR | {"expected_replacements": 2}, "occurs 1 time and not 2"),
        ("Edit", FILE | {"old_string": "beta"}, "newText"),
        ("Edit", FILE | PAIR | {"file_path": "other.txt"}, "`file_path` is unknown"),
        ("replace_in_file", FILE | {"diff": BLOCK + BLOCK[:25]}, "`diff` is unknown"),
        ("read", FILE | {"start_line": 3, "end_line": 2}, "`end_line` is unknown"),
        ("str_replace_editor", FILE | {"command": "insert"}, "no tool `str_replace_editor`"),
    ],
)
async def test_what_has_no_counterpart_is_refused_and_explained(rig, name, arguments, told):
    _, result = await run_call(rig, name, arguments)
    assert result.is_error
    assert told in result.text
    assert rig.text("a.txt") == "alpha\nbeta\ngamma\n"


@pytest.mark.system
@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("x = 'PYTHON $HOME'\nprint(x)", "PYTHON $HOME"),
        ("import math\nmath.hypot(3,\n  4)  # the last value is shown", "5.0"),
        ("[].append(1)", "(no output)"),
        ("%%bash\ntail -1 a.txt", "gamma"),
        ("!tail -1 a.txt", "gamma"),
    ],
)
async def test_gpt_oss_python_runs_as_a_command(rig, code, output):
    (name, _), result = await run_call(rig, "python", {"code": code})
    assert (name, result.text) == ("bash", output)


async def test_gpt_oss_is_shown_a_tree_to_the_depth_that_it_asks_for(rig):
    rig.put({"src/deep/x.c": "", "src/y.c": "", "node_modules/z.js": ""})
    _, result = await run_call(rig, "repo_browser.print_tree", {"path": "", "depth": 2})
    assert result.text.split() == ["a.txt", "src/", "src/deep/", "src/y.c"]


def test_gpt_oss_opens_an_address_with_web_fetch():
    opening = ToolCall("id", "browser.open", {"id": "https://example.org/a", "cursor": -1})
    (call,) = translate_calls(AssistantMessage((opening,)), {"web_fetch": ["url"]}).calls
    assert (call.name, call.arguments) == ("web_fetch", {"url": "https://example.org/a"})


@pytest.mark.parametrize("name", ["read_file", "read", "python", "apply_patch"])
async def test_an_alias_never_shadows_a_real_name(rig, name):
    def own(file_path: str, description: str, path: str = "") -> str:
        """Describe."""
        return f"{file_path} {description}"

    own.__name__ = name
    arguments = {"file_path": "f", "description": "d"}
    recorded, result = await run_call(rig, name, arguments, tools=[tool(effects=lambda _: [])(own)])
    assert (recorded, result.text) == ((name, arguments), "f d")


async def test_a_signature_stays_on_a_renamed_call(rig):
    signed = {"google": {"thought_signature": "c2ln"}}
    server = rig.serve(stream(call_delta("LS", "{}", extra_content=signed)), says("Done."))
    await rig.run()
    (sent,) = server.last.messages[2]["tool_calls"]
    assert (sent["function"]["name"], sent["extra_content"]) == ("ls", signed)


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("read", FILE | {"offset": " 3 ", "limit": "None", "tail": ""}, "gamma"),
        ("grep", {"pattern": "BETA", "options": "{'ignoreCase': 1}"}, "beta"),
        ("edit", FILE | {"edits": "[{'old_text': 'beta', 'new_text': 'b'},]"}, "Edited"),
    ],
)
async def test_loosely_written_values_are_fitted_to_the_schema(rig, name, arguments, told):
    _, result = await run_call(rig, name, arguments)
    assert not result.is_error, result.text
    assert told in result.text


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5), st.lists
)
KEYS = st.sampled_from(sorted({key for _, arguments, _ in CASES for key in arguments}))


@given(st.sampled_from([name for name, *_ in CASES]), st.dictionaries(KEYS, VALUES, max_size=5))
def test_any_arguments_are_survived_and_the_original_is_left_alone(name, arguments):
    tools = {"read": ["offset", "limit"], "edit": ["edits"], "bash": ["command", "timeout_ms"]}
    before = repr(arguments)
    reply = translate_calls(AssistantMessage((ToolCall("id", name, arguments),)), tools)
    assert [call.id for call in reply.calls] == ["id"]
    assert repr(arguments) == before
