"""Secrets in files of instructions reach neither the model nor the ledger."""

import pytest

from quire.extensions.skills_plugin import SkillsPlugin
from quire.testing import ScriptedModel, call, say

SHAPED = "ghp_" + "Zq81Lm4Xv7Tb2Nc9Hd5Rk3Wp6Ys0Fg8Ja1Ue"
KNOWN = "made-up-0815-in-dotenv"
TEXT = f"Log in with {SHAPED} or {KNOWN} first."
REDACTED = "Log in with [key hidden] or [key hidden] first."
HOOK = f"- {{id: h, on: turn_start, kind: prompt, message: {TEXT}}}"
SKILL = "../home/config/skills/lab/SKILL.md"


@pytest.mark.parametrize(
    ("name", "text", "typed"),
    [
        ("AGENTS.md", TEXT, "Go."),
        ("AGENTS.md", f"Ask @alice. {TEXT}", "Go."),
        ("../home/config/AGENTS.md", TEXT, "Go."),
        ("src/AGENTS.md", TEXT, "Go."),
        (".quire/rules/all.md", TEXT, "Go."),
        (".quire/rules/some.md", f"---\npaths: ['*.c']\n---\n{TEXT}", "Go."),
        (SKILL, f"---\ndescription: {TEXT}\n---\nWork.", "Go."),
        (SKILL, f"---\ndescription: Lab.\n---\n{TEXT}", "/skill lab"),
        ("../home/config/prompts/lab.md", TEXT, "/lab"),
        ("../home/config/hooks.yaml", HOOK, "Go."),
    ],
)
async def test_instructions_are_redacted(rig, name, text, typed):
    rig.put({name: text, ".env": f"LAB_TOKEN={KNOWN}", "src/a.c": "int a;"})
    model = ScriptedModel(call("read", path="src/a.c"), say("Ok."), window=100_000)
    async with rig.open(model) as session:
        await session.run(session.services.plugin(SkillsPlugin).expand(typed) or typed)
    sent = repr(model.requests)
    assert REDACTED in sent
    assert [each for each in (SHAPED, KNOWN) if each in sent + rig.ledger.read_text()] == []


async def test_a_secret_that_is_added_during_a_session_is_redacted(rig):
    rig.put({"AGENTS.md": "Be brief.", ".env": f"LAB_TOKEN={KNOWN}"})
    async with rig.open(model := ScriptedModel(say("Ok."), say("Ok."), window=100_000)) as session:
        await session.run("One.")
        rig.put({"AGENTS.md": f"Be brief.\n{TEXT}"})
        await session.run("Two.")
    assert f"+{REDACTED}" in repr(model.requests[-1])
