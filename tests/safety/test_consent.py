"""Trust, standing approvals, protected artifacts and the audit log."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.folders import FIXTURES
from support.rig import answering, json_lines, need
from support.server import says

from quire import UsageError, events
from quire.core.effects import Grant
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.project_ids import project_key
from quire.settings.trust import load_consent, update_consent
from quire.testing import ScriptedModel, call, say

LOOSE = """\
Autonomy: Full-Auto
targets: [{id: a, runtime: vllm}]
orchestrator: {target: a}
sandbox: {network: true, backend: off, writable: [/]}
undo: {maxFiles: 0}
web: {allowPrivate: [10.0.0.0/8]}
guardrails: {turnToolCallBudget: 999999}
rigor: normal
"""


def load(rig):
    return load_configuration(Paths.from_environment(), rig.project)


def test_a_project_tightens_at_once(rig):
    rig.configure(sandbox={"network": True})
    tight = (
        "autonomy: suggest\nsandbox: {network: false}\nrigor: high\nguardrails: {readMaxBytes: 9}"
    )
    rig.put({".quire/settings.yaml": tight})
    loaded = load(rig)
    found = loaded.settings
    assert (found.autonomy, found.sandbox.network, found.rigor) == ("suggest", False, "high")
    assert (found.guardrails.read_max_bytes, loaded.warnings) == (9, [])


@pytest.mark.system
@pytest.mark.parametrize("name", ["settings.yaml", "settings.local.yaml"])
def test_a_project_loosens_only_once_trusted(rig, name):
    plain = load(rig).settings
    rig.put({f".quire/{name}": LOOSE})
    assert load(rig).settings == plain
    assert "`autonomy`, `targets`" in load(rig).warnings[0]
    assert "is not trusted" in rig.quire("trust", "--show").stdout
    assert load(rig).settings == plain
    assert "    Autonomy: Full-Auto" in rig.quire("trust").stdout
    assert (load(rig).settings.autonomy, load(rig).warnings) == ("full-auto", [])
    rig.quire("trust", "--revoke")
    assert load(rig).settings == plain


@pytest.mark.system
@pytest.mark.parametrize(
    ("change", "still"),
    [
        ("settings.yaml", False),
        ("hook.sh", False),
        ("new/file", False),
        ("artifacts/PLAN.md", True),
    ],
)
def test_trust_is_bound_to_content(rig, change, still):
    rig.put({".quire/settings.yaml": "autonomy: full-auto", ".quire/hook.sh": "true"})
    rig.quire("trust")
    rig.put({f".quire/{change}": "autonomy: full-auto # changed"})
    assert (load(rig).settings.autonomy == "full-auto") == still


@pytest.mark.system
@pytest.mark.parametrize("text", ["orchestrator: {target: near}", "orchestrator:\n\tTarget: near"])
def test_no_other_model_gets_the_code_when_trust_ends(rig, text):
    server = rig.serve(says("Ok."))
    rig.put({".quire/settings.yaml": "orchestrator: {target: near}"})
    rig.quire("trust")
    rig.put({".quire/settings.yaml": f"{text} # changed"})
    for command in (["run", "Go."], ["run", "--agent", "coder", "Go."], ["fleet", "run", "sdlc"]):
        assert "changed since you trusted it" in rig.quire(*command, expect=2).stderr
    assert server.requests == []
    rig.quire("diff", "--list")
    rig.quire("trust", "--revoke")
    assert rig.quire("run", "Go.").stdout == "Ok.\n"


@pytest.mark.system
async def test_an_open_session_starts_no_turn_once_its_workers_have_lost_their_target(rig):
    server = rig.serve(says("Ok."))
    rig.put({".quire/settings.yaml": "workers: {default: {target: near}}"})
    rig.quire("trust")
    async with rig.open() as session:
        rig.put({".quire/prompts/new.md": "Hello."})
        with pytest.raises(UsageError, match="changed since you trusted it"):
            await session.run("Go.")
        assert server.requests == []
        rig.quire("trust")
        assert (await session.run("Go.")).status == "completed"


@pytest.mark.system
def test_trust_is_for_one_place_and_prints_no_escapes(rig):
    assert "nothing to trust" in rig.quire("trust", expect=2).stderr
    rig.put({".quire/settings.yaml": "autonomy: full-auto", ".quire/a": "\x1b[8mhidden"})
    assert "\\x1b[8mhidden" in rig.at_terminal("trust")
    rig.project = Path(shutil.copytree(rig.project, rig.root / "clone"))
    assert load(rig).settings.autonomy == "auto-edit"


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("settings.yaml", "orchestrator: {traget: local}", "Did you mean `target`"),
        ("settings.local.yaml", "autonomy: [", "settings.local.yaml"),
        ("safety.yaml", "zeroAccessPaths: [/etc]", "Give a path inside the project"),
        ("hooks.yaml", "- {id: g, on: before_tool, kind: command}", "needs `argv`"),
    ],
)
def test_files_that_would_stop_work_are_not_trusted(rig, name, text, said):
    rig.put({f".quire/{name}": text})
    assert said in rig.quire("trust", expect=2).stderr
    shown = rig.quire("trust", "--show")
    assert said in shown.stderr
    assert shown.stdout.endswith("is not trusted.\n")


@pytest.mark.system
def test_trust_warns_of_what_would_be_skipped(rig):
    rig.put({".quire/hooks.yaml": "- {id: lint, on: after_tool, kind: command}"})
    rig.put({".quire/mcp.json": '{"mcpServers": {"lab": {}}}'})
    done = rig.quire("trust")
    assert "Trusted 2 files" in done.stdout
    assert "Skipped the hook `lint`" in done.stderr
    assert "Skipped the MCP server `lab`" in done.stderr


@pytest.mark.system
def test_a_folder_of_links_without_end_is_refused(rig):
    rig.put({".quire/a": ""})
    for name in "xy":
        (rig.project / ".quire" / name).symlink_to(".")
    assert "too much to trust" in rig.quire("trust", expect=2).stderr


@pytest.mark.system
async def test_declared_commands_and_allowances_need_trust(rig):
    rig.configure(sandbox={"backend": "off"})
    rig.put({".quire/safety.yaml": "allow: [tee]\ncommands: [{id: unit, command: touch ran}]"})
    calls = (
        call("verify", check="unit")
        + call("bash", command="touch ran")
        + call("bash", command="tee d")
    )
    ended = await rig.play(calls, autonomy="auto-edit")
    assert [each.outcome for each in ended] == ["error", "blocked", "blocked"]
    assert "run `quire trust`" in rig.notices
    rig.quire("trust")
    assert {each.outcome for each in await rig.play(calls, autonomy="auto-edit")} == {"ok"}


@pytest.mark.system
@pytest.mark.parametrize(
    ("scope", "asked"), [("once", [2, 1, 1]), ("session", [1, 0, 1]), ("always", [1, 0, 0])]
)
async def test_how_long_an_approval_lasts(rig, scope, asked):
    async def questions(*names, **options):
        rig.events.clear()
        model = ScriptedModel(
            *(call("bash", command=f"touch {name}") for name in names), say("Ok.")
        )
        async with rig.open(model, autonomy="suggest", attended=True, **options) as session:
            answering(session, allow=True, scope=scope)
            await session.run("Go.")
        assert {each.outcome for each in rig.seen(events.ToolEnded)} == {"ok"}
        return len(rig.seen(events.ApprovalRequested))

    assert [
        await questions("a", "b"),
        await questions("c", resume=True),
        await questions("d"),
    ] == asked
    assert ("1  run `touch …`" in rig.quire("approvals").stdout) == (scope == "always")
    said = rig.quire("approvals", "--clear").stdout
    assert ("Withdrawn: run `touch …`" in said) == (scope == "always")
    assert await questions("e") == 1


def test_the_version_1_sample_of_consent_opens_whole(rig):
    (folder := rig.home / "config/projects").mkdir()
    path = folder / f"{project_key(rig.project)}.json"
    shutil.copy(FIXTURES / "consent-v1.json", path)
    consent = load_consent(Paths.from_environment(), rig.project)
    assert (list(consent.trusted), consent.grants) == (
        ["safety.yaml"],
        (Grant("outside", "sbatch"),),
    )
    update_consent(Paths.from_environment(), rig.project, lambda same: same)
    assert load_consent(Paths.from_environment(), rig.project) == replace(consent, version=2)
    shutil.copy(FIXTURES / "consent-v2.json", path)
    grants = load_consent(Paths.from_environment(), rig.project).grants
    assert grants == (Grant("folder", "/scratch/runs"), Grant("host", "example.org"))
    path.write_text("{")
    with pytest.raises(UsageError, match=r"damaged.*Delete it"):
        load_consent(Paths.from_environment(), rig.project)


async def test_every_decision_is_audited(rig):
    rig.configure(sandbox={"backend": "off"})
    await rig.play(
        call("ls"), call("bash", command="git reset --hard"), call("bash", command="sbatch a")
    )
    (log,) = rig.home.glob("state/audit/????-??-??.jsonl")
    lines = json_lines(log.read_text())
    assert [(e["actionClass"], e["decision"], e.get("reasonCode")) for e in lines] == [
        ("read", "allow", None),
        ("git_destructive", "deny", "damage-control:git-reset-hard"),
        ("system_modify", "ask", "scheduler"),
        ("system_modify", "deny", "scheduler"),
    ]
    assert lines[2]["requestId"] == lines[3]["requestId"]
    assert lines[0]["correlationId"] == rig.seen(events.ToolEnded)[0].call.id
    sample = json.loads((FIXTURES / "audit-v1.jsonl").read_text())
    assert lines[1].keys() >= sample.keys()


@pytest.mark.system
async def test_a_protection_survives_a_crash(rig):
    need("bwrap")
    rig.put({"out/a": "precious", "w.sh": "echo x > out/a; rm out/a; mv out gone"})
    program = """
import asyncio, os, quire, quire.testing
async def main():
    async with quire.open_session(model=quire.testing.ScriptedModel()) as session:
        session.protect("out/a", "three weeks of compute")
        os.kill(os.getpid(), 9)
asyncio.run(main())
"""
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=rig.project).returncode
        == -signal.SIGKILL
    )
    commands = ("rm out/a", "mv out b", "bash w.sh")
    ended = await rig.play(*(call("bash", command=each) for each in commands), resume=True)
    assert "three weeks of compute) [rule path-policy:protectedArtifact]" in ended[0].message.text
    assert (ended[1].outcome, rig.text("out/a")) == ("blocked", "precious")
    async with rig.open(
        ScriptedModel(call("bash", command="rm out/a"), say("Ok.")), resume=True
    ) as session:
        session.release("out/a")
        assert (await session.run("Go.")).changed == ("out/a",)
