"""Who gets the credit for what hooks, delegates and git write and commit."""

import json
import sys

import pytest
from support.editor import COMMAND
from support.server import calls, says
from support.undo import ON_LINUX
from support.workers import report, serve_dispatcher

pytestmark = pytest.mark.system

LINE = "a line that is long enough to count"
WRITE = f"echo {LINE} > a.txt"
COMMIT = f"{WRITE} && git commit -qam Theirs"
OTHER_AGENT = """
import json, os, subprocess, sys
for line in sys.stdin:
    asked = json.loads(line)
    if asked["method"] == "session/prompt":
        subprocess.run(sys.argv[1], shell=True, check=True, env=os.environ | {"AI_AGENT": "other"})
    result = {"protocolVersion": 1, "sessionId": "s", "stopReason": "end_turn"}
    print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


@pytest.fixture
def repo(rig):
    rig.commit({"a.txt": "a\n", "b.txt": "b\n"})
    return rig


def roles(rig):
    """Commit whatever is left, and return the roles in the newest commit."""
    if rig.git("status", "--porcelain", "-uno"):
        rig.quire("commit", "-am", "Theirs")
    subject, *trailers = rig.git("log", "-1", "--format=%s%n%(trailers:keyonly)").split()
    assert subject == "Theirs"
    return [each for each in trailers if each != "Quire-Evidence"]


def add_hook(rig, command, **more):
    hook = {"id": "h", "on": "after_tool", "kind": "command", "argv": ["sh", "-c", command]}
    rig.put({"../home/config/hooks.yaml": json.dumps([hook | more])})


@pytest.mark.parametrize("command", [WRITE, COMMIT])
@pytest.mark.parametrize("sandbox", [True, False])
async def test_the_users_hook_claims_nothing(repo, command, sandbox):
    add_hook(repo, command, sandbox=sandbox)
    await repo.use("ls")
    assert roles(repo) == []


async def test_nor_does_it_in_a_worker(repo):
    add_hook(repo, WRITE, tools=["ls"])
    serve_dispatcher(repo, [calls("dispatch", task="LOOK")], {"LOOK": [calls("ls"), report()]})
    await repo.run()
    assert roles(repo) == []


@pytest.mark.parametrize("command", [WRITE, COMMIT])
async def test_a_delegate_is_only_assisted(repo, command):
    peer = {"id": "peer", "command": sys.executable, "args": ["-c", OTHER_AGENT, command]}
    main = [calls("dispatch", task="Go.", agent="peer")]
    serve_dispatcher(repo, main, delegation={"agents": [peer]})
    await repo.run()
    assert roles(repo) == ["Assisted-by"]


def test_so_is_a_delegate_that_is_another_quire(repo):
    repo.serve(calls("bash", command=COMMIT), says("Done."), autonomy="full-auto", autoCheck=False)
    repo.put({"../other/config/settings.yaml": repo.settings_file.read_text()})
    peer = {"id": "peer", "command": COMMAND[0], "args": COMMAND[1:]}
    peer["env"] = {"QUIRE_HOME": str(repo.root / "other")}
    repo.serve(delegation={"agents": [peer]}, autonomy="full-auto")
    repo.quire("run", "--agent", "peer", "Go.")
    assert roles(repo) == ["Assisted-by"]


@ON_LINUX
@pytest.mark.parametrize(("path", "written"), [("a.txt", ["a.txt"]), ("b.txt", ["b.txt"])])
async def test_a_line_with_a_checkout_keeps_the_credit_for_its_other_writes(repo, path, written):
    repo.put({"b.txt": "the user's\n"})
    repo.git("stash")
    await repo.bash(f"git checkout -b new && git stash pop && echo {LINE} >> {path}")
    assert repo.receipts[0]["tree"]["written"] == written
    assert roles(repo) == ["Assisted-by", "Co-authored-by"]
