"""Claude Code's agent definitions, as recipes."""

from pathlib import Path

import pytest
from support.server import says
from support.workers import serve_dispatcher, tools_of

from quire.dispatch.recipes import Recipes
from quire.session.toolset import tool_capabilities
from quire.settings.paths import Paths

NOT_YAML = 'description: Reviews: well. Examples:\\n<example>\nuser: "Do it"\n</example>'
READING = "read grep find ls code_nav context web_fetch"


def definition(keys, name="critic", description="description: Reviews: well."):
    return f"---\nname: {name}\n{description}\n{keys}\ncolor: red\n---\n\nYou are {name}.\n"


def load(rig):
    warnings = []
    recipes = Recipes(
        Paths.from_environment(), rig.project, tool_capabilities(print), warnings.append
    )
    return {each.id: each for each in recipes.all}, warnings


@pytest.mark.parametrize("description", ['description: "Reviews: well."', NOT_YAML])
@pytest.mark.parametrize(
    ("keys", "tools"),
    [
        ("tools: Read, Grep, Glob # not Bash", "read grep find ls"),
        ('"Tools": [write, "MultiEdit", WebSearch, Task, mcp__x__Bash]', "write edit"),
        ("tools:\n  - Read\n  - Bash\nmodel: opus", "read bash jobs"),
        ("  tools:Read", "read"),
        ("allowed-tools: Read", "read"),
        ("tools: Read, Bash(git diff:*, Write)", "read"),
        ("tools: []", ""),
        ("tools:", ""),
        ("tools: Read, NotebookEdit # alone", "read"),
        ("tools: NotebookEdit, Edit", "edit"),
        ("tools: Read, Edit\ndisallowedTools: NotebookEdit", "read"),
        ("tools: Read\nskills: [mesh]", "read context"),
        ("", f"{READING} write edit bash jobs"),
        ("disallowedTools: Write, Edit, Bash(rm:*)", READING),
        ("tools: Read, Edit\npermissionMode: plan", "read"),
    ],
)
def test_an_agent_gets_no_more_than_it_asks_for(rig, description, keys, tools):
    text = "\ufeff" + definition(keys, "Critic", description).replace("\n", "\r\n")
    rig.put({".claude/agents/review/any-name.md": text})
    found, warnings = load(rig)
    critic = found["critic"]
    assert (" ".join(critic.tools), critic.description) == (tools, "Reviews: well.")
    assert (critic.capability_class == "read-only") == (set(tools.split()) <= set(READING.split()))
    assert bool(warnings) == ("git diff" in keys or "alone" in keys)


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ("hooks:\n  PreToolUse:\n    - matcher: Bash", "PreToolUse"),
        ("isolation: worktree", "isolation"),
        ("maxTurns: few", "whole number"),
        ("tools: Read\ntools: Bash", "twice"),
    ],
)
def test_one_whose_limits_cannot_be_kept_is_skipped(rig, keys, told):
    rig.put({".claude/agents/a.md": definition(keys), ".claude/agents/README.md": "# Agents"})
    found, (warning,) = load(rig)
    assert "critic" not in found
    assert told in warning


def test_a_blank_description_skips_only_that_one(rig):
    rig.put({".claude/agents/a.md": definition("", description='description: " "')})
    found, (warning,) = load(rig)
    assert ("critic" in found, "coder" in found) == (False, True)
    assert "needs a `description`" in warning


def test_the_projects_replaces_the_users_and_neither_replaces_quires(rig):
    for folder, turns in ((Path.home(), 3), (rig.project, 5)):
        rig.put({f"{folder}/.claude/agents/a.md": definition(f"maxTurns: {turns}")})
    rig.put({f"{Path.home()}/.claude/agents/b.md": definition("", "verifier")})
    found = load(rig)[0]
    assert (found["critic"].source, found["critic"].budget.tool_calls) == ("project", 5)
    assert (found["verifier"].source, found["claude-verifier"].source) == ("built-in", "user")


@pytest.mark.system
def test_one_runs_as_a_worker(rig):
    rig.put({".claude/agents/a.md": definition("tools: Read, Grep")})
    server = serve_dispatcher(rig, (), {"LOOK": [says("All is well.")]})
    assert "All is well." in rig.quire("run", "--agent", "critic", "LOOK").stdout
    assert tools_of(server.last) == ["read", "grep"]
    assert "You are critic." in server.last.messages[0]["content"]
