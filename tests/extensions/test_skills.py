"""Skills and prompt templates."""

import json
import subprocess

import pytest
from support.rig import CAUTIOUS
from support.server import calls, says
from support.tmux import Tmux

from quire.extensions.skills import SHIPPED, read_skill
from quire.testing import ScriptedModel, call, say

CONFIG = "../home/config"


def skill(name, body="BODY", **keys):
    keys = {"name": name, "description": f"About {name}: all of it"} | keys
    lines = (f"{key.replace('_', '-')}: {value}" for key, value in keys.items())
    return "\n".join(["---", *lines, "---", body, ""])


def load(name, **more):
    return call("context", scope="skills", query=name, **more)


def listed(rig, *arguments):
    rows = json.loads(rig.quire("skills", *arguments or ["list"], "--json").stdout)["skills"]
    return {row["name"]: (row["origin"], row["state"]) for row in rows}


@pytest.mark.parametrize("folder", sorted(SHIPPED.iterdir()), ids=lambda folder: folder.name)
def test_the_shipped_skills_keep_to_the_format(folder):
    assert read_skill(folder).format_warnings == []


async def test_the_prompt_lists_skills_and_a_body_comes_on_demand(rig):
    mesh = f"{CONFIG}/skills/mesh"
    rig.put({f"{mesh}/SKILL.md": skill("mesh"), f"{mesh}/ref/a.md": "MORE"})
    steps = load("Mesh"), load("mesh", path="ref/a.md"), load("mesh", path="../../settings.yaml")
    rig.configure()
    await rig.run(model := ScriptedModel(*steps, say("Ok.")))
    system = model.requests[0].prompt.system
    assert ("- mesh: About mesh: all of it" in system, "BODY" in system) == (True, False)
    body, file, outside = (request.messages[-1].text for request in model.requests[1:])
    assert ("BODY" in body, "ref/a.md" in body, file) == (True, True, "MORE")
    assert "has no file" in outside


@pytest.mark.system
def test_precedence_and_the_trust_gate(rig):
    places = ("../user/.claude/skills", f"{CONFIG}/skills", ".github/skills", ".quire/skills")
    rig.put(
        {
            f"{place}/{name}/SKILL.md": skill(name)
            for n, place in enumerate(places)
            for name in ("all", f"s{n}")
        }
    )
    found = listed(rig)
    assert [found[name] for name in ("s0", "s2", "s3", "all")] == [
        ("~/.claude/skills", "ready"),
        (".github/skills", "untrusted"),
        ("project", "untrusted"),
        ("user", "ready"),
    ]
    rig.quire("trust")
    assert (listed(rig)["all"], listed(rig)["s2"][1]) == (("project", "ready"), "untrusted")
    rig.configure(skills={"trustProjectCompatRoots": True})
    assert listed(rig)["s2"][1] == "ready"


async def test_an_untrusted_or_bad_skill_never_reaches_the_model(rig):
    rig.put({".claude/skills/foe/SKILL.md": skill("foe"), f"{CONFIG}/skills/bad/SKILL.md": "BODY"})
    await rig.run(model := ScriptedModel(load("foe"), say("Ok.")))
    assert "foe" not in model.requests[0].prompt.system
    assert "trustProjectCompatRoots" in model.requests[1].messages[-1].text
    assert rig.notices.count("bad/SKILL.md needs a `description`") == 1


@pytest.mark.parametrize(
    "limits", [{"allowed_tools": "Read Bash(git:*)"}, {"disallowed_tools": "[write, edit]"}]
)
async def test_tool_limits_hold_for_the_turn_and_approve_nothing(rig, limits):
    rig.put({f"{CONFIG}/skills/look/SKILL.md": skill("look", **limits)})
    write, run = call("write", path="f", content="x"), call("bash", command="touch g")
    rig.configure(sandbox=CAUTIOUS)
    model = ScriptedModel(load("look"), write, run, say("Ok."), write, say("Ok."))
    async with rig.open(model, autonomy="auto-edit") as session:
        await session.run("Go.")
        assert not list(rig.project.iterdir())
        await session.run("Again.")
    assert "does not allow `write`" in model.requests[2].messages[-1].text
    assert rig.text("f") == "x"


@pytest.mark.system
def test_the_user_invokes_a_manual_skill_and_the_flags_choose(rig):
    rig.put({"own/SKILL.md": skill("own", disable_model_invocation="true  # only me")})
    server = rig.serve(says("Ok."), says("Ok."))
    rig.quire("--skill", "own", "run", "/skill own Do it.")
    system, asked = (message["content"] for message in server.last.messages)
    assert ("own" in system.split("\n\n")[-1], "Do it." in asked, "BODY" in asked) == (
        False,
        True,
        True,
    )
    rig.quire("run", "--no-skills", "Go.")
    assert "slurm-jobs" not in server.last.messages[0]["content"]
    assert "has no SKILL.md" in rig.quire("run", "--skill", "none", "Go.", expect=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff---\r\nName: a\r\nDescription: Use when: [x] fails\r\n---\r\n\r\nBODY\r\n",
        "\n---\ndescription: >\n  Use when:\n  [x] fails\nmetadata:\n  version: 1\n---\nBODY",
        "---\ndescription: Use when: [x] fails\nmetadata:\n  version: 1\n---\nBODY",
        "---\ndescription: 'Use when: [x] fails'\nversion: 7\n---\nBODY",
    ],
)
def test_a_skill_as_people_write_it(rig, text):
    rig.put({"a/SKILL.md": text})
    found = read_skill(rig.project / "a")
    assert (found.name, found.description, found.body) == ("a", "Use when: [x] fails", "BODY")


@pytest.mark.system
def test_a_recipe_names_skills_that_its_worker_can_load(rig):
    rig.put({f"{CONFIG}/agents/a.md": "---\ndescription: A\nskills: [slurm-jobs]\n---\nBe."})
    server = rig.serve(calls("context", scope="skills", query="slurm-jobs"), says("Ok."))
    rig.quire("run", "--agent", "a", "Go.")
    assert "load these skills, with `context`: slurm-jobs" in server.last.messages[0]["content"]
    assert "sbatch" in server.last.results[0]


@pytest.mark.system
def test_validate_and_inspect(rig):
    rig.put({"s/a/SKILL.md": skill("Not_A", allowed_tools="Read"), "s/b/SKILL.md": "No keys."})
    report = rig.quire("skills", "validate", "s", expect=1).stdout
    assert [line.split()[0] for line in report.splitlines()] == ["ok", "invalid"]
    assert "that of its folder" in rig.quire("skills", "validate", "s/a").stdout
    facts = json.loads(rig.quire("skills", "inspect", "s/a", "--json").stdout)
    assert (facts["allowedTools"], facts["body"], len(facts["sha256"])) == (["read"], "BODY", 64)


@pytest.mark.system
async def test_install_and_update_from_git_with_drift(rig):
    rig.commit({"pack/mesh/SKILL.md": skill("mesh", "ONE")})
    rig.quire("skills", "install", f"{rig.project.as_uri()}#main:pack/mesh", "--name", "grid")
    assert listed(rig)["grid"] == ("user", "ready")
    assert "up to date" in rig.quire("skills", "update", "grid").stdout
    rig.commit({"pack/mesh/SKILL.md": skill("mesh", "TWO")})
    rig.put({f"{CONFIG}/skills/grid/SKILL.md": skill("mesh", "MINE")})
    assert "MINE" in await rig.use("context", scope="skills", query="grid")
    assert "has been changed since it was installed" in rig.notices
    assert "--force" in rig.quire("skills", "update", "--all", expect=1).stderr
    rig.quire("skills", "update", "--all", "--force")
    assert "TWO" in rig.text(f"{CONFIG}/skills/grid/SKILL.md")


@pytest.mark.system
def test_an_index_and_a_flag_pin_what_is_installed(rig):
    rig.put({"mesh/SKILL.md": skill("mesh"), "../secret": "KEY"})
    (rig.project / "mesh/link").symlink_to(rig.root / "secret")
    digest = json.loads(rig.quire("skills", "inspect", "./mesh", "--json").stdout)["sha256"]
    entry = {"name": "grids", "description": "Refining", "sourceUrl": str(rig.project / "mesh")}
    index = {"skills": [entry | {"sha256": digest}, entry | {"name": "old", "sha256": "00"}]}
    rig.put({f"{CONFIG}/skill-marketplace.json": json.dumps(index)})
    assert listed(rig, "search", "GRIDS refin") == {"grids": ("index", "available")}
    assert "not the pinned" in rig.quire("skills", "install", "old", expect=1).stderr
    assert not (rig.home / "config/skills").exists()
    rig.quire("skills", "install", "grids")
    assert listed(rig, "search", "grids") == {"grids": ("user", "ready")}
    assert not (rig.home / "config/skills/grids/link").exists()
    rig.quire("skills", "install", "./mesh", "--sha256", digest)
    rig.put({"mesh/SKILL.md": skill("mesh", "OTHER")})
    forced = rig.quire("skills", "update", "--all", "--force", expect=1)
    assert forced.stderr.count("not the pinned") == 2
    own = rig.home / "config/skills/mesh"
    assert "already" in rig.quire("skills", "install", own, "--force", expect=2).stderr


@pytest.mark.system
def test_a_name_in_the_index_is_not_taken_for_a_folder_and_a_loose_file_is_refused(rig):
    rig.put({"../shelf/SKILL.md": skill("mesh", "LISTED"), "note.md": skill("note")})
    index = {"skills": [{"name": "mesh", "sourceUrl": str(rig.root / "shelf")}]}
    rig.put({f"{CONFIG}/skill-marketplace.json": json.dumps(index)})
    rig.quire("skills", "install", "mesh")
    rig.put({"mesh/SKILL.md": skill("mesh", "PLANTED")})
    rig.quire("skills", "update", "mesh")
    assert "LISTED" in rig.text(f"{CONFIG}/skills/mesh/SKILL.md")
    assert "folder of its own" in rig.quire("skills", "install", "note.md", expect=2).stderr


@pytest.mark.system
@pytest.mark.parametrize(
    ("source", "why"),
    [("nowhere", "not a path"), ("file:///no/such", "could not fetch"), (".", "no SKILL.md")],
)
def test_a_bad_source_is_named(rig, source, why):
    with rig.start("skills", "install", source, stderr=subprocess.STDOUT) as process:
        assert why in process.stdout.read()
    assert process.returncode


@pytest.mark.system
@pytest.mark.parametrize(
    ("body", "given", "sent"),
    [
        ("A $2 B $1 C $3.", 'x "y z"', "A y z B x C $3."),
        ("It costs $1.50.", "why", "It costs $1.50.\n\nwhy"),
        ("All: $ARGUMENTS; $@ at $10", "it's $1", "All: it's $1; it's $1 at $10"),
        ("---\r\nargument-hint: [a] [b]\r\n---\r\nNo place.", "more", "No place.\n\nmore"),
    ],
)
def test_a_template_is_filled_in(rig, body, given, sent):
    rig.put({"../user/.claude/commands/git/Audit.md": body})
    server = rig.serve(says("Ok."), autonomy="full-auto")
    rig.quire("run", f"/audit {given}")
    assert server.last.messages[1]["content"] == sent


@pytest.mark.system
def test_a_projects_template_needs_trust(rig):
    rig.put({".quire/prompts/go.md": "GO"})
    server = rig.serve(says("Ok."))
    assert "quire trust" in rig.quire("run", "/go", expect=2).stderr
    assert "Did you mean `go`" in rig.quire("run", "/goo x", expect=2).stderr
    assert not server.requests


@pytest.mark.system
def test_in_the_terminal(rig):
    rig.put(
        {
            f"{CONFIG}/prompts/audit.md": "---\ndescription: AUDITS\n---\nAudit $1.",
            "m/SKILL.md": skill("mesh"),
        }
    )
    rig.put(
        {
            f"{CONFIG}/prompts/undo.md": "X",
            f"{CONFIG}/mcp.json": '{"mcpServers": {"lab": {"command": "x"}}}',
        }
    )
    index = {"skills": [{"name": "mesh", "sourceUrl": str(rig.project / "m")}]}
    rig.put({f"{CONFIG}/skill-marketplace.json": json.dumps(index)})
    server = rig.serve(says("Audited."), says("Meshed."))
    terminal = Tmux(rig)
    terminal.type("/aud")
    terminal.expect("AUDITS")
    terminal.send("it solver")
    terminal.expect("Audited.")
    assert server.last.messages[1]["content"].endswith("Audit solver.")
    terminal.send("/prompts")
    terminal.expect("/undo hidden by a command")
    terminal.send("/extensions")
    terminal.expect("lab MCP server")
    terminal.send("/skill")
    terminal.expect("Skills >")
    terminal.send("mesh")
    terminal.expect("Installed mesh")
    terminal.send("/skill mesh Refine it.")
    terminal.expect("Meshed.")
    assert "BODY" in server.last.messages[-1]["content"]
