"""Real programs, driven through a terminal of their own."""

import json
import os
import sys

import pytest
from support.rig import CAUTIOUS, answering, need

from quire import events
from quire.testing import ScriptedModel, call, say
from quire.workspace import pseudo_terminal

pytestmark = pytest.mark.system

PYTHON = f"{os.path.realpath(sys.executable)} -q"
PATIENT = {"timeout_ms": 120_000}
WAITS = "\n[job j1 waits for input]"
CRASH = """\
#include <stdio.h>
int at(int *p) { return *p; }
int main(int count, char **_) {
    for (puts("begun"); count > 1;) {}
    return at(0);
}
"""
EVENT_LOOP = """\
import os, select, subprocess, threading
def spin():
    while True: pass
loop = select.epoll()
loop.register(0, select.EPOLLIN)
while True:
    loop.poll()
    exec(os.read(0, 999))
"""
"""Like Julia, it watches the terminal with `epoll`, even while a statement waits for more."""


def start(command, **more):
    return call("bash", command=command, options={"interactive": True, **more})


def send(text, **more):
    return call("jobs", action="send", options={"text": text, **PATIENT, **more})


async def replies(rig, *calls, **options):
    return [each.message.text for each in await rig.play(*calls, **options)]


@pytest.mark.parametrize("backend", ["auto", "landlock", "off"])
async def test_python_replies_with_what_is_new_and_takes_both_keys(rig, backend):
    rig.configure(sandbox={"backend": backend})
    first, block, slow, busy, stopped, _, ended, late = await replies(
        rig,
        start(PYTHON),
        send("import time\r\ndef f(x):\n\treturn x * 7\n\n"),
        send("time.sleep(0.3); f(6)"),
        send("time.sleep(999)\nf(1)", timeout_ms=500),
        send("^C"),
        send("pass") + send("\x04"),
        send("1"),
    )
    assert first.endswith(f">>>{WAITS}")
    assert block == f">>> import time\n>>> def f(x):\n...     return x * 7\n... \n>>>{WAITS}"
    assert slow == f">>> time.sleep(0.3); f(6)\n42\n>>>{WAITS}"
    assert busy.endswith("or send ^C]\n[not typed: the last 1 line]")
    assert stopped.endswith(f"KeyboardInterrupt\n>>>{WAITS}")
    assert "[job j1 (exit 0" in ended
    assert "has ended" in late


async def test_gdb_finds_a_crash_and_interrupts_a_loop(rig):
    need("gdb", "gcc")
    rig.put({"a.c": CRASH})
    *_, crash, _, _, stopped, _ = await replies(
        rig,
        start("gcc -g a.c && gdb -q -nx ./a.out"),
        call("jobs", action="wait"),
        send("run\nbt"),
        send("set confirm off\ntbreak 4\nrun loop"),
        send("continue", timeout_ms=500),
        send("^C"),
        send("quit"),
    )
    assert "SIGSEGV" in crash
    assert "at (p=0x0) at a.c:2\n#1" in crash
    assert "SIGINT" in stopped
    assert stopped.endswith(f"(gdb){WAITS}")


async def test_pdb_is_pointed_to_and_a_plain_read_is_seen_to_wait(rig):
    rig.put({"a.py": "x = 41\nbreakpoint()\nprint('got', open(0).readline())\n"})
    plain, _, value, reading, ended = await replies(
        rig,
        call("bash", command=f"{PYTHON} a.py"),
        start(f"{PYTHON} a.py"),
        send("p x + 1"),
        send("c"),
        send("it"),
    )
    assert '{"interactive":true}' in plain
    assert value == f"(Pdb) p x + 1\n42\n(Pdb){WAITS}"
    assert reading == f"(Pdb) c{WAITS}"
    assert ended.startswith("it\ngot it\n[job j1 (exit 0")


@pytest.mark.skipif(sys.platform != "linux", reason="epoll needs Linux")
@pytest.mark.parametrize(
    ("statement", "waits"),
    [
        ("loop.poll(999)", False),
        ("subprocess.Popen(['sleep', '999'])", False),
        ("threading.Thread(target=spin).start()", False),
        ("os.write(1, b'half done'); loop.poll(999)", False),
        ("os.write(1, b'julia> '); loop.poll(999)", True),
    ],
)
async def test_an_event_loop_waits_for_input_only_if_idle_or_at_a_prompt(
    rig, monkeypatch, statement, waits
):
    monkeypatch.setattr(pseudo_terminal, "_PROMPT_SECONDS", 0)
    rig.put({"repl.py": EVENT_LOOP})
    typed = send(statement) if waits else send(statement, timeout_ms=500)
    _, idle, reply = await replies(rig, start(f"{PYTHON} repl.py"), send("print(6 * 7)"), typed)
    assert idle.endswith(f"42{WAITS}")
    assert reply.endswith(WAITS if waits else "or send ^C]")


async def test_what_cannot_be_typed_is_refused_with_a_remedy(rig):
    told = await replies(
        rig,
        call("bash", command="sleep 999", background=True),
        send("x", id="j1"),
        start("cat"),
        call("jobs", action="send"),
        send("a\bb"),
        send("git \\"),
        send("x" * 5_000),
        start("cat", node="far"),
    )
    wanted = ["interactive", "", "Give what", "plain text", "plain text", "a file", "this machine"]
    assert [word in text for word, text in zip(wanted, told[1:], strict=True)] == [True] * 7


@pytest.mark.parametrize(
    ("program", "text"),
    [("sh", "cd . && touch made"), ("cat", "shell touch made"), ("cat", "system('touch made')")],
)
async def test_the_users_rules_hold_for_what_is_typed(rig, program, text):
    (rig.home / "config/safety.yaml").write_text("deny: [touch]\n")
    _, refused, allowed = await rig.play(start(program), send(text), send("echo fine"))
    assert (refused.outcome, allowed.outcome) == ("blocked", "ok")
    assert "deny:touch" in refused.message.text
    assert "made" not in allowed.message.text


@pytest.mark.parametrize(
    ("autonomy", "sandbox", "more", "asks"),
    [
        ("suggest", {}, {}, True),
        ("auto-edit", CAUTIOUS, {}, True),
        ("full-auto", CAUTIOUS, {}, False),
        ("full-auto", {}, {"unsandboxed": True}, True),
    ],
)
async def test_typing_needs_the_approval_that_a_command_would(rig, autonomy, sandbox, more, asks):
    rig.configure(sandbox=sandbox)
    model = ScriptedModel(start(PYTHON, **more), send("print((1, 2))"), send("^C"), say("Done."))
    async with rig.open(model, autonomy=autonomy, attended=True) as session:
        answering(session, allow=True)
        await session.run("Go.")
    typed = [each.effects[0].typed for each in rig.seen(events.ApprovalRequested)]
    assert typed == (["", "print((1, 2))\n"] if asks else [])


async def test_the_shell_has_the_state_and_the_sandbox_and_secrets_are_hidden(rig, outside):
    need("bwrap")
    os.environ["LAB_API_KEY"] = key = "q8Zr41LmXw07TbNc55Yh"
    rig.put({"notes": key})
    *_, reply = await replies(
        rig,
        call("bash", command=f"export OUT={outside}; go() {{ sh; }}"),
        start("go"),
        send("cat notes; touch $OUT/canary"),
    )
    assert "[key hidden]" in reply
    assert "Read-only file system" in reply
    assert not [each for each in rig.seen(events.ToolOutput) if key in each.text]


async def test_a_typed_change_is_its_own_turns_and_outdates_a_check(rig):
    need("make")
    rig.commit({"a.c": "0\n", "Makefile": "test:\n\ttest -s a.c\n"})
    script = [start("sh"), send("echo 1 > a.c"), call("bash", command="make test"), send(": > a.c")]
    model = ScriptedModel(*[lambda _: script.pop(0) if script else say("Ok.")] * 20)
    async with rig.open(model) as session:
        assert (await session.run("One.")).verification == "unvalidated_mutation"
        script += [send("echo 3 > a.c"), send("exit")]
        assert (await session.run("Two.")).changed == ("a.c",)
        for before in ("", "0\n"):
            await session.undo()
            assert rig.text("a.c") == before


async def test_the_end_of_an_interactive_job_is_no_check(rig):
    need("make")
    rig.commit({"Makefile": "test:\n\tread answer\n"})
    *_, ended = await replies(rig, start("make test"), send("yes"))
    assert "(exit 0" in ended
    assert '"make test"' in rig.ledger.read_text()
    assert '"passed"' not in rig.ledger.read_text()


async def test_a_hook_for_bash_judges_typed_text(rig):
    script = """! grep -q '"command":"touch barred"' || exit 2"""
    hook = {"id": "h", "on": "before_tool", "kind": "command", "tools": ["bash"]}
    hook |= {"argv": ["sh", "-c", script], "timeoutMs": 60_000}
    rig.put({"../home/config/hooks.yaml": json.dumps([hook])})
    _, refused, _ = await replies(rig, start("sh"), send("touch barred"), send("touch free"))
    assert "[hook h]" in refused
    assert [(rig.project / name).exists() for name in ("barred", "free")] == [False, True]
