"""Hooks: they add words, refuse and protect, and never allow."""

import asyncio
import json
import os

import pytest
from support.rig import need
from support.workers import makes, report, serve_dispatcher

from quire import events
from quire.agent.plugin import Plugin
from quire.testing import ScriptedModel, call, say

pytestmark = pytest.mark.system

WRITE = call("write", path="f", content="x")


def declare(rig, *hooks, place="../home/config/hooks.yaml"):
    named = [{"id": f"h{n}", "kind": "command"} | hook for n, hook in enumerate(hooks)]
    rig.put({place: json.dumps(named)})


def shell(on, script, **more):
    return {"on": on, "argv": ["sh", "-c", script], "timeoutMs": 20_000, **more}


def effect(on, kind, **more):
    return {"on": on, "kind": "effect", "effect": {"kind": kind, **more}}


def heard(model):
    return "\n".join(message.text for message in model.requests[-1].messages)


async def test_each_event_gives_its_payload(rig):
    moments = ["turn_start", "before_tool", "after_tool", "turn_end", "on_compaction"]
    declare(rig, *(shell(on, "cat >> log") for on in moments))
    rig.put({"big": "Some words.\n" * 3_000})
    steps = [call("read", path="big", offset=n + 1) for n in range(3)]
    async with rig.open(
        ScriptedModel(*steps, say("Ok."), say("Summary."), window=60_000)
    ) as session:
        await session.run("Go.")
        await session.compact()
    payloads = {each["event"]: each for each in map(json.loads, rig.text("log").splitlines())}
    assert list(payloads) == moments
    assert payloads["turn_start"] == {
        "version": 1,
        "event": "turn_start",
        "project": str(rig.project),
        "sessionId": session.id,
        "prompt": "Go.",
    }
    assert payloads["before_tool"]["arguments"]["path"] == "big"
    assert "Some words." in payloads["after_tool"]["result"]["text"]
    assert payloads["turn_end"]["answer"] == "Ok."


@pytest.mark.parametrize(
    "hook",
    [
        shell("before_tool", "echo FROZEN >&2; exit 2"),
        effect("before_tool", "block_tool", reason="FROZEN"),
        {"on": "before_tool", "kind": "prompt", "message": "FROZEN", "severity": "hard-block"},
    ],
)
async def test_a_hook_blocks_the_tools_that_it_names(rig, hook):
    declare(rig, hook | {"tools": "Write"})
    refused, other = await rig.play(WRITE, call("ls"))
    assert (refused.outcome, other.outcome) == ("blocked", "ok")
    assert "[hook h0] FROZEN" in refused.message.text
    assert not (rig.project / "f").exists()


async def test_a_hook_refuses_a_prompt(rig):
    declare(rig, shell("turn_start", "grep -q secret && echo NOT THAT && exit 2"))
    outcome = await rig.run(model := ScriptedModel(), "The secret.")
    assert (outcome.status, outcome.reason, model.requests) == ("failed", "[hook h0] NOT THAT", [])
    await rig.run(model := ScriptedModel(say("Ok.")), "Next.", resume=True)
    assert "secret" not in heard(model)
    rig.quire("receipt", "verify", outcome.run_id)


@pytest.mark.parametrize("argv", [["./guard.sh"], ["sh", "-e", "guard.sh"]])
async def test_the_model_cannot_change_a_hooks_script(rig, argv):
    need("bwrap")
    rig.put({"guard.sh": "#!/bin/sh\ntouch ran\n"})
    (rig.project / "guard.sh").chmod(0o755)
    declare(rig, {"on": "turn_end", "argv": argv, "sandbox": False})
    await rig.play()
    assert ("must be in .quire" in rig.notices, (rig.project / "ran").exists()) == (True, False)
    declare(rig, {"on": "turn_end", "argv": argv, "timeoutMs": 20_000})
    sneak = call("bash", command="python3 -c \"open('guard' + '.sh', 'w')\"")
    await rig.play(call("read", path="guard.sh"), call("write", path="guard.sh", content=""), sneak)
    assert (rig.text("guard.sh")[-4:], (rig.project / "ran").exists()) == ("ran\n", True)


async def test_what_a_hook_says_at_the_end_reaches_the_user_and_the_next_turn(rig):
    rig.put({"../user/end.sh": "echo TESTS FAILED; exit 1"})
    declare(
        rig, {"on": "turn_end", "argv": ["sh", "~/end.sh"], "timeoutMs": 20_000, "tools": ["edt"]}
    )
    await rig.play()
    await rig.run(model := ScriptedModel(say("Ok.")), resume=True)
    assert ("TESTS FAILED" in rig.notices, "TESTS FAILED" in heard(model)) == (True, True)
    assert "Did you mean `edit`" in rig.notices


async def test_no_output_grants_permission(rig):
    declare(rig, shell("before_tool", """echo '{"decision": "allow", "permission": "allow"}'"""))
    (ended,) = await rig.play(WRITE, autonomy="suggest")
    assert ended.outcome == "blocked"


async def test_words_reach_the_model_with_the_result_or_as_a_note(rig):
    declare(
        rig,
        shell("after_tool", "echo LINT"),
        shell("after_tool", "echo NOTE", **{"as": "reminder"}),
        effect("turn_start", "inject_reminder", message="UNITS"),
    )
    await rig.run(model := ScriptedModel(WRITE, say("Ok.")))
    *_, units, _, result, note = (message.text for message in model.requests[-1].messages)
    assert [text.split()[-1] for text in (units, result, note)] == ["UNITS", "LINT", "NOTE"]


@pytest.mark.parametrize(
    ("hook", "requests"),
    [
        (shell("turn_end", "echo GO ON; exit 2"), 4),
        (effect("turn_end", "request_continuation", message="GO ON"), 2),
        (effect("turn_start", "require_tool", toolName="verify"), 2),
    ],
)
async def test_a_turn_is_sent_on_a_bounded_number_of_times(rig, hook, requests):
    declare(rig, hook)
    outcome = await rig.run(ScriptedModel(*[say("Ok.")] * 9))
    assert (outcome.status, outcome.requests) == ("completed", requests)


@pytest.mark.parametrize(
    "hook", [effect("turn_start", "protect_path", path="f"), effect("turn_start", "lock_tools")]
)
async def test_a_hook_protects_and_locks(rig, hook):
    declare(rig, hook)
    rig.put({"f": ""})
    (ended,) = await rig.play(WRITE)
    assert ended.outcome == "blocked"


async def test_a_hook_is_sandboxed_and_what_it_changes_is_undone(rig):
    need("bwrap")
    declare(rig, shell("turn_start", f"touch inside {rig.home}/config/outside", optional=True))
    await rig.play()
    assert ((rig.project / "inside").exists(), (rig.home / "config/outside").exists()) == (
        True,
        False,
    )
    rig.quire("undo")
    assert not (rig.project / "inside").exists()


async def test_a_bad_or_slow_hook_is_named_and_the_rest_run(rig):
    need("bwrap")
    declare(
        rig,
        {"on": "turn_strat", "argv": ["true"], "optional": True},
        {"on": "after_tool"},
        {"on": "turn_end", "argv": ["no-such-hook"], "timeoutMs": 20_000},
        shell("turn_start", "sleep 999", timeoutMs=100, optional=True),
        shell("turn_start", "echo FINE"),
    )
    await rig.run(model := ScriptedModel(say("Ok.")))
    for part in ("Did you mean `turn_start`", "needs `argv`", "`h2` was passed", "over 100 ms"):
        assert part in rig.notices
    assert ("FINE" in heard(model), rig.sleepers()) == (True, [])


@pytest.mark.parametrize("sandbox", [True, False])
@pytest.mark.parametrize(
    ("hook", "said"),
    [
        (shell("before_tool", "", argv=["no-such-hook"]), "no-such-hook"),
        (shell("before_tool", "no-such-hook"), "not found. Mend its command"),
        (shell("before_tool", "", argv=["python3", "-c", "{}['tool']"]), "KeyError: 'tool'"),
        (shell("before_tool", "exit 3"), "gave no verdict"),
        (shell("before_tool", "kill -9 $$"), "gave no verdict"),
        (shell("before_tool", "sleep 999", timeoutMs=100), "100 ms. Raise its `timeoutMs`"),
        (shell("before_tool", "exit 2", tools=["writ"]), "It refused"),
    ],
)
async def test_a_guard_that_fails_refuses_the_call(rig, hook, said, sandbox):
    declare(rig, hook | {"sandbox": sandbox})
    (ended,) = await rig.play(WRITE)
    assert (said in ended.message.text, (rig.project / "f").exists()) == (True, False)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("- {id: g, on: before_tol, kind: command, argv: [x]}", "Did you mean `before_tool`"),
        ("- {id: g, on: before_tool, kind: command, arvg: [x]}", "Did you mean `argv`"),
        ("- {id: g, on: after_tool, kind: effect, effect: {kind: protect_path}}", "needs `path`"),
        ("- {id: g, on: before_tool, kind: prompt, message: No, severity: hard}", "hard-block"),
        ("- {id: g, on: before_tool", "not valid YAML"),
    ],
)
async def test_no_turn_starts_while_a_guard_is_invalid(rig, text, said):
    rig.put({"../home/config/hooks.yaml": text})
    outcome = await rig.run(model := ScriptedModel(WRITE))
    assert (outcome.status, model.requests) == ("failed", [])
    assert said in outcome.reason
    assert "until you mend" in outcome.reason


@pytest.mark.parametrize("start", ["Version: 1", "version: 1\nHooks:"])
async def test_a_file_whose_hooks_are_all_commented_out_stops_nothing(rig, start):
    rig.put({"../home/config/hooks.yaml": f"{start}\n# - {{id: g, on: before_tool}}\n"})
    await rig.play(WRITE)
    assert rig.text("f") == "x"


async def test_no_turn_starts_while_an_extension_with_hooks_is_invalid(rig):
    folder = "../home/config/extensions/lab"
    rig.put({f"{folder}/quire-extension.yaml": "id: lab\nversoin: 1\ndescription: Ours"})
    assert (await rig.run(ScriptedModel(say("Ok.")))).status == "completed"
    declare(rig, shell("before_tool", "exit 2"), place=f"{folder}/hooks.yaml")
    outcome = await rig.run(model := ScriptedModel(WRITE))
    assert ("lab has hooks" in outcome.reason, model.requests) == (True, [])


async def test_a_hook_that_is_no_guard_is_heard_whatever_its_status(rig):
    failing = "echo {} >&2; exit {}".format
    optional = shell("before_tool", failing("BEFORE", 1), optional=True)
    declare(rig, optional, shell("after_tool", failing("AFTER", 139)))
    await rig.run(model := ScriptedModel(WRITE, *[say("Ok.")] * 2))
    assert ("BEFORE" in heard(model), "AFTER" in heard(model), rig.text("f")) == (True, True, "x")


async def test_a_later_file_can_turn_off_an_invalid_guard(rig):
    declare(rig, {"on": "before_tool"})
    declare(rig, shell("before_tool", "exit 2", enabled=False), place=".quire/hooks.yaml")
    rig.quire("trust")
    await rig.play(WRITE)
    assert rig.text("f") == "x"


async def test_a_projects_hooks_need_trust_and_a_later_file_wins(rig):
    declare(rig, shell("turn_start", "echo USER"))
    declare(rig, shell("turn_start", "echo PROJECT", optional=True), place=".quire/hooks.yaml")
    local = "\ufeffHooks:\r\n- {id: h0, On: turn_start, kind: prompt, message: LOCAL}\r\n"
    said = []
    for step in (
        bool,
        lambda: rig.quire("trust"),
        lambda: rig.put({".quire/hooks.local.yaml": local}),
        lambda: rig.quire("trust"),
    ):
        step()
        await rig.run(model := ScriptedModel(say("Ok.")))
        said.append(heard(model).split()[-1])
    assert said == ["USER", "PROJECT", "USER", "LOCAL"]


async def test_a_projects_guard_does_not_end_with_its_trust(rig):
    declare(rig, effect("before_tool", "block_tool", reason="FROZEN"), place=".quire/hooks.yaml")
    rig.quire("trust")
    rig.put({".quire/prompts/new.md": "Hello."})
    outcome = await rig.run(model := ScriptedModel(WRITE))
    assert ("changed since you trusted it" in outcome.reason, model.requests) == (True, [])
    rig.quire("trust", "--revoke")
    await rig.play(WRITE)
    assert rig.text("f") == "x"


def test_a_worker_is_held_by_hooks_too(rig):
    declare(rig, effect("before_tool", "block_tool", reason="FROZEN"))
    server = serve_dispatcher(rig, (), {"": [makes("f")[0], report()]})
    rig.quire("run", "--agent", "coder", "Go.")
    assert "FROZEN" in server.last.results[0]


async def test_a_recall_is_an_event_and_fires_the_compaction_hook(rig):
    declare(rig, shell("on_compaction", "cat >> log"))
    rig.put({"big": "Some words.\n" * 3_000})
    steps = [call("read", path="big", offset=n + 1) for n in range(3)]
    async with rig.open(ScriptedModel(*steps, say("Ok."), say("Sum."), window=60_000)) as session:
        await session.run("Go.")
        await session.compact()
        session.recall(ref := rig.seen(events.ToolEnded)[0].entry)
    await rig.play(call("context", scope="recall", ref=ref), resume=True)
    recalls = [(ref, "operator"), (ref, "tool")]
    assert [(each.ref, each.trigger) for each in rig.seen(events.ResultRecalled)] == recalls
    fired = list(map(json.loads, rig.text("log").splitlines()))
    assert [each["stage"] for each in fired] == ["summary", *["working_set_recall"] * 2]
    assert [(each["ref"], each["trigger"]) for each in fired[1:]] == recalls


async def test_the_budget_is_for_hooks_without_a_limit_of_their_own(rig):
    os.environ["QUIRE_HOOK_BUDGET_MS"] = "100"
    slow = {"on": "turn_start", "argv": ["sleep", "999"], "optional": True}
    declare(rig, slow, shell("turn_start", "sleep 0.2; echo x > done"))
    await rig.play()
    assert rig.notices.count("it took over 100 ms") == 1
    assert rig.text("done") == "x\n"


async def test_a_step_of_closing_is_cut_short_at_its_budget(rig):
    class Slow(Plugin):
        async def aclose(self):
            await asyncio.sleep(999)

    os.environ["QUIRE_SHUTDOWN_HOOK_MS"] = "50"
    async with rig.open(ScriptedModel()) as session:
        session.services.plugins.append(Slow())
    assert "took over 50 ms" in rig.notices
