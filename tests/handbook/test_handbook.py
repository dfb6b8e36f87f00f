"""Handbooks, rules and the profile, as the model gets them and as `quire context` keeps them."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.server import refuses, says
from support.tmux import Tmux
from support.workers import asked_by_workers, report, serve_dispatcher, told, tools_of

from quire.handbook.plugin import HandbookPlugin
from quire.handbook.rules import read_rules
from quire.settings.paths import Paths
from quire.testing import ScriptedModel, call, say

PROJECT = {
    "README.md": "# Heat\n\n![badge](x)\n\nA solver for the heat equation on a regular grid.\n",
    "Makefile": "test:\n\ttrue\n",
    ".clang-format": "",
    "src/main.c": "int main() {}\n" + "int x;\n" * 60,
    "io/read.py": "def read(): pass\n" * 60,
    "tests/test_a.py": "def test(): pass\n",
}
DRAFT = {
    "projectName": "Heat",
    "identity": "Solves it.",
    "conventions": ["Use SI."],
    "invariants": ["Energy is conserved."],
    "sections": [],
}


async def system_text(rig, window=100_000, **options):
    await rig.run(model := ScriptedModel(say("Ok."), window=window), **options)
    return model.requests[0].prompt.system


def notes(request):
    return [m.text for m in request.messages if getattr(m, "origin", "") == "quire"]


@pytest.mark.parametrize(
    ("names", "read"),
    [
        (["CLAUDE.md", "CLIO-CODER.md", "AGENTS.md"], ["AGENTS.md"]),
        (["CLAUDE.md", "CLIO-CODER.md"], ["CLIO-CODER.md"]),
        (["agents.md", "../Claude.md"], ["agents.md"]),
        (["../CLAUDE.md", "AGENTS.md", "sub/AGENTS.md"], ["../CLAUDE.md", "AGENTS.md"]),
        (["../AGENTS.md", "AGENTS.md", "AGENTS.override.md"], ["AGENTS.override.md"]),
        (["../home/config/AGENTS.md", "CLAUDE.md"], ["../home/config/AGENTS.md", "CLAUDE.md"]),
    ],
)
async def test_which_handbooks_are_read(rig, names, read):
    rig.put({name: f"\ufeff<!-- aside -->\r\nFROM {name}\r\n" for name in names})
    text = await system_text(rig)
    assert re.findall(r'">\nFROM (\S+)\n</project-context>', text) == read
    assert "FROM" not in await system_text(rig, context_files=False)


async def test_a_link_to_a_secret_and_a_strangers_file_above_are_not_read(rig):
    rig.commit({"key": "SECRET"})
    rig.put({"../AGENTS.md": "STRANGER"})
    (rig.project / "AGENTS.md").symlink_to("key")
    if os.geteuid() == 0:
        os.chown(rig.root / "AGENTS.md", 12345, 12345)
        assert "STRANGER" not in await system_text(rig)
    assert "SECRET" not in await system_text(rig)


async def test_a_long_handbook_is_cut_to_the_window_and_keeps_its_headings(rig):
    rig.put({"AGENTS.md": "Some words.\n" * 1_000 + "## Releasing\nLAST", "../CLAUDE.md": "SHORT"})
    small = await system_text(rig, 8_000)
    assert len(small) < 4_700
    assert re.search(r"(?s)SHORT.*goes on.*## Releasing\n</", small)
    assert "LAST" in await system_text(rig)


@pytest.mark.system
async def test_local_guidance_comes_once_at_the_tail_and_again_after_a_summary(rig):
    rule = "---\nPaths: '*.f90'\nexcludes: [old]\n---\nIMPLICIT NONE"
    rig.put(
        {
            "src/AGENTS.md": "SRC",
            "src/gpu/CLAUDE.md": "GPU",
            "src/gpu/a.f90": "",
            "old/b.f90": "",
            ".quire/rules/f/fortran.md": rule,
            ".quire/rules/all.md": "ALWAYS",
            ".quire/rules/off.md": "---\nenabled: false\n---\nNEVER",
            ".quire/rules/bad.md": "---\npath: x\n---\nNEVER",
        }
    )
    look = call("bash", command="cat src/gpu/a.f90")
    steps = call("read", path="old/b.f90"), look, call("read", path="src/gpu/a.f90"), say("Ok.")
    model = ScriptedModel(*steps, say("Fine."), say("Summary."), look, say("Ok."))
    async with rig.open(model) as session:
        await session.run("Go.")
        await session.run("More.")
        await session.compact()
        await session.run("Again.")
    given = [re.findall(r'">\n(.*)', "\n".join(notes(request))) for request in model.requests]
    due = ["SRC", "GPU", "IMPLICIT NONE"]
    assert given[:4] == [[], [], due, due]
    assert given[-1] == due
    (system,) = {request.prompt.system for request in model.requests}
    assert re.findall("ALWAYS|NEVER|SRC", system) == ["ALWAYS"]
    assert "`path` is unknown. Did you mean `paths`?" in rig.notices


async def test_an_edit_reaches_the_next_turn_and_leaves_the_prefix_alone(rig):
    rig.put({"AGENTS.md": "METRES"})
    async with rig.open(model := ScriptedModel(*[say("Ok.")] * 4)) as session:
        for text in ("METRES", "FURLONGS", "FURLONGS", "METRES"):
            rig.put({"AGENTS.md": text})
            await session.run("Go.")
    assert len({request.prompt.system for request in model.requests}) == 1
    changed, again = notes(model.requests[-1])
    assert "\n-METRES\n+FURLONGS\n" in changed
    assert "are again those of the system prompt" in again


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ({"AGENTS.md": "Words.\n" * 3_000 + "NEW"}, "+NEW"),
        ({"AGENTS.md": ""}, '-<project-context path="AGENTS.md">'),
        ({"AGENTS.override.md": "NEW"}, '-<project-context path="AGENTS.md">'),
        ({".quire/profile.yaml": "responsePosture: concise"}, "+The user's preferences"),
    ],
)
async def test_each_kind_of_change_is_told(rig, files, line):
    rig.put({"AGENTS.md": "Words.\n" * 3_000})
    async with rig.open(model := ScriptedModel(say("Ok."), say("Ok."))) as session:
        rig.put(files)
        await session.run("Go.")
    assert f"\n{line}" in notes(model.requests[0])[0]


@pytest.mark.parametrize(
    ("policy", "entry"),
    [("structural-v1", "compactionSummary"), ("adaptive-v1", "contextEviction")],
)
async def test_guidance_is_in_every_request_although_room_is_made(rig, policy, entry):
    def step(request):
        return say("Summary.") if not request.may_call else steps.pop(0)

    steps = [call("write", path=f"src/f{n}", content="word " * 2_000) for n in range(16)]
    steps.append(say("Done."))
    rig.put({"AGENTS.md": "METRES", "src/AGENTS.md": "SRC"})
    rig.configure(context={"workingSet": {"policy": policy}})
    async with rig.open(model := ScriptedModel(*[step] * 40, window=20_000)) as session:
        rig.put({"AGENTS.md": "FURLONGS"})
        await session.run("Go.")
    assert rig.entries(entry)
    for request in [each for each in model.requests if each.may_call][1:]:
        assert {"+FURLONGS", "SRC"} <= set("\n".join(notes(request)).split("\n"))


@pytest.mark.system
@pytest.mark.parametrize(
    "look",
    [
        call("bash", command="ls src"),
        call("bash", command="cat src/a.py; false"),
        call("code_nav", mode="outline", query="src/a.py"),
    ],
)
async def test_any_look_at_a_folder_brings_its_guidance(rig, look):
    rig.put({"src/AGENTS.md": "SRC", "src/a.py": ""})
    await rig.run(model := ScriptedModel(look, say("Ok.")))
    assert "\nSRC\n" in notes(model.requests[1])[0]


async def test_guidance_is_found_when_the_project_is_the_root_folder(rig):
    rig.put({"src/AGENTS.md": "SRC"})
    tool_env = SimpleNamespace(root=Path("/"), redact=str)
    journal = SimpleNamespace(emit=pytest.fail, view=SimpleNamespace(units=[]))
    plugin = HandbookPlugin(Paths.from_environment(), tool_env, journal, rig.project / "src")
    plugin._rules = []
    openings = {page.text: opening for page, opening in plugin._local_guidance()}
    assert openings["SRC"] == f"Under {rig.project.relative_to('/')}/src/, keep to this too:"


@pytest.mark.parametrize(
    ("scope", "covered"),
    [
        ("paths: [/src/]", "ab"),
        ("paths: src/*.f90, lib/*.{c,h}", "ac"),
        ("paths: ['*.f90', '*.c', '!src/**']", "cd"),
        ("paths: [kernels]", "b"),
        ("paths: '*.f90'\nexcludes: [old/]", "a"),
        ("excludes: src", "cd"),
    ],
)
def test_what_a_rules_globs_cover(rig, scope, covered):
    rig.put({"rules/r.md": f"---\n{scope}\n---\nX"})
    (rule,) = read_rules(rig.project / "rules", pytest.fail)
    paths = "src/a.f90", "src/kernels/b.cu", "lib/c.c", "x/old/d.f90"
    assert "".join(Path(path).stem for path in paths if rule.covers(path)) == covered


async def test_no_text_of_a_handbook_is_dropped_unsaid(rig):
    rig.put({"AGENTS.md": b"```\n<!-- SPDX -->\n```\n<!-- open\ncaf\xe9\nEND"})
    assert re.search(r"(?s)SPDX.*END", await system_text(rig))
    assert "Save it as UTF-8" in rig.notices


async def test_the_projects_profile_wins_key_by_key(rig):
    own = "responsePosture: Concise\ncommitMessageStyle: terse\n"
    rig.put(
        {"../home/config/profile.yaml": own, ".quire/profile.yaml": "responsePosture: thorough"}
    )
    assert "preferences: Explain thoroughly. Write terse commit messages." in await system_text(rig)
    rig.put({".quire/profile.yaml": "responsePosture: loud"})
    assert "Keep answers short." in await system_text(rig)
    assert "profile.yaml: `responsePosture` cannot be `loud`" in rig.notices


@pytest.mark.system
def test_a_worker_gets_the_handbook_and_the_index(rig):
    server = serve_dispatcher(rig, (), {"": [report()]})
    rig.put({"AGENTS.md": "FURLONGS"})
    rig.quire("run", "--agent", "coder", "X")
    assert "FURLONGS" in server.last.messages[0]["content"]
    assert "code_nav" in tools_of(server.last)
    rig.quire("-nc", "run", "--agent", "coder", "X")
    assert "FURLONGS" not in server.last.messages[0]["content"]


@pytest.mark.system
def test_init_drafts_from_the_tree_and_refresh_renews_only_its_own_part(rig):
    rig.put(PROJECT)
    rig.quire("context", "init", "--heuristic")
    text = rig.text("AGENTS.md")
    assert text.startswith("# project\n\nA solver for the heat equation on a regular grid.\n")
    for fact in (
        "test: `make test`",
        "`src/`: about 60 lines of C",
        "`tests/`: tests",
        "`src/main.c`",
    ):
        assert fact in text
    rig.put({"AGENTS.md": f"{text}\nMINE\n", "new/a.jl": "f() = 1\n"})
    assert "are renewed" in rig.quire("context", "refresh").stdout
    assert re.search(r"(?s)Julia.*MINE\n\Z", rig.text("AGENTS.md"))
    rig.put({"AGENTS.md": (edited := text.replace("make test", "make check"))})
    assert "You have edited" in rig.quire("context", "refresh").stdout
    rig.quire("context", "init", "--heuristic", "--apply")
    assert rig.text("AGENTS.md") == edited


@pytest.mark.system
def test_init_changes_the_users_text_only_when_asked(rig):
    rig.put(PROJECT | {"CLAUDE.md": (mine := b"\xef\xbb\xbf# Mine\r\n\r\ncaf\xe9\r\n")})
    for flags in ((), ("--rewrite",), ("--preview", "--yes"), ("--propose",)):
        rig.quire("context", "init", "--heuristic", *flags)
        assert rig.bytes("CLAUDE.md") == mine
    assert len(list(rig.project.glob(".quire/proposals/proposed-*"))) == 3
    rig.quire("context", "init", "--heuristic", "--apply")
    assert (added := rig.bytes("CLAUDE.md")).startswith(mine)
    assert added.count(b"\n") == added.count(b"\r\n") > 9
    rig.quire("context", "init", "--heuristic", "--rewrite", "--yes")
    (copy,) = rig.project.glob(".quire/proposals/replaced-*")
    assert (b"caf\xe9" in copy.read_bytes(), b"Mine" in rig.bytes("CLAUDE.md")) == (True, False)
    assert not (rig.project / "AGENTS.md").exists()
    rig.quire("context", "reset", "--yes")
    assert list(rig.project.glob(".quire/proposals/*.md")) == [copy]


@pytest.mark.system
def test_init_adds_to_the_handbook_in_use_and_repeats_none_of_it(rig):
    rig.put(PROJECT | {"AGENTS.md": "", "CLAUDE.md": (mine := "## Layout\r\nMine.  \n\n\n")})
    for _ in range(2):
        rig.quire("context", "init", "--heuristic", "--apply")
    text = rig.text("CLAUDE.md")
    assert (text.startswith(mine), rig.text("AGENTS.md")) == (True, "")
    assert (text.count("## Layout"), text.count("## Checks")) == (1, 1)
    rig.put({"AGENTS.override.md": "X"})
    assert "AGENTS.override.md hides" in rig.quire("context", "init", "--heuristic").stderr
    rig.put({"AGENTS.md": "Mine".encode("utf-16")})
    assert "not UTF-8" in rig.quire("context", "init", "--heuristic", "--apply", expect=2).stderr


@pytest.mark.system
def test_adopting_takes_each_file_in_once_and_leaves_it(rig):
    rig.put({"CLAUDE.md": "ONE", ".cursor/rules/a.mdc": "TWO", "../user/.codex/AGENTS.md": "THREE"})
    for flag in ("--adopt", "--global", "--global"):
        rig.quire("context", "init", "--heuristic", "--apply", flag)
    assert re.findall("ONE|TWO|THREE", rig.text("AGENTS.md")) == ["ONE", "TWO", "THREE"]
    assert rig.text("CLAUDE.md") == "ONE"
    rig.put({"CLAUDE.md": "ONE\nFOUR"})
    rig.quire("context", "init", "--heuristic", "--apply", "--adopt")
    assert re.findall("ONE|FOUR", rig.text("AGENTS.md")) == ["ONE", "FOUR"]


@pytest.mark.system
def test_init_with_a_model_and_without_one_that_answers(rig):
    rig.put(PROJECT)
    serve_dispatcher(rig, (), {"": [refuses(400, "no")]}, workers={"maxRetries": 0})
    assert "from the tree alone" in rig.quire("context", "init", "--preview").stderr
    server = serve_dispatcher(rig, (), {"": [says(json.dumps(DRAFT))]})
    assert json.loads(rig.quire("context", "init", "--json").stdout)["outcome"] == "written"
    assert "## Hard invariants\n\n1. Energy is conserved." in rig.text("AGENTS.md")
    assert "make test" in told(server.last)


@pytest.mark.system
def test_status_and_reset(rig):
    rig.put(PROJECT | {"AGENTS.md": "MINE", "AGENTS.override.md": "X", ".quire/handoffs/a.md": ""})
    rig.quire("context", "index")
    assert "AGENTS.override.md (1 characters)" in rig.quire("context").stdout
    assert "--yes" in rig.quire("context", "reset", expect=2).stderr
    rig.quire("context", "reset", "--yes")
    assert not [*rig.home.glob("cache/index/*"), *rig.project.glob(".quire/*")]
    assert rig.text("AGENTS.md") == "MINE"
    rig.quire("context", "reset", "--all", "--yes")
    assert [path.name for path in rig.project.glob("AGENTS*")] == ["AGENTS.override.md"]


@pytest.mark.system
@pytest.mark.parametrize("command", ["/init", "/context init"])
def test_init_in_the_terminal(rig, command):
    rig.put(PROJECT)
    serve_dispatcher(rig, (), {"Draft": [says(json.dumps(DRAFT))]})
    terminal = Tmux(rig, columns=120)
    terminal.send(command)
    terminal.expect("Write this to AGENTS.md?")
    terminal.press("Down", "Enter")
    terminal.expect("Wrote AGENTS.md.")
    terminal.send("/context refresh")
    terminal.expect("AGENTS.md is up to date.")


@pytest.mark.system
async def test_the_wiki_is_written_and_updated_and_keeps_the_users_edits(rig):
    def states(*flags):
        return [
            line.split()[0] for line in rig.quire("context", "wiki", *flags).stdout.splitlines()
        ]

    pages = {"folder io/": [says("Reads meshes. And more.")], "folder src/": [says("The solver.")]}
    server = serve_dispatcher(rig, (), pages, autonomy="read-only")
    rig.commit(PROJECT | {".quire/settings.yaml": "rigor: normal"})
    rig.quire("trust")
    assert (states("--status"), states(), len(server.requests)) == (
        ["missing"] * 2,
        ["current"] * 2,
        2,
    )
    assert "src/main.c: main" in told(asked_by_workers(server, "src/")[0])
    assert "write" not in tools_of(server.last)
    assert "[io/](<io.part.md>): Reads meshes.\n" in rig.text(".quire/wiki/index.md")
    assert ".quire is trusted" in rig.quire("doctor", expect=1).stdout
    rig.put({"src/main.c": PROJECT["src/main.c"] + "int y;\n"})
    assert states("--status") == ["current", "stale"]
    assert (states("--update"), len(server.requests)) == (["current"] * 2, 3)
    rig.put({".quire/wiki/io.part.md": "MINE", ".quire/wiki/index.md": "MINE"})
    assert (states(), rig.text(".quire/wiki/io.part.md")) == (["edited", "current"], "MINE")
    assert rig.text(".quire/wiki/index.md") == "MINE"
    found = await rig.use("code_nav", mode="wiki", query="solver src/main.c")
    assert found == '.quire/wiki/src.part.md: "The solver."'
