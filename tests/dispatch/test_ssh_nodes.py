"""Workers and checks on real SSH hosts, each in a network of its own."""

import json
import os
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from support.lab import join_lab, open_lab
from support.rig import need, processes, wait_for
from support.server import calls, says
from support.workers import (
    asked_by_workers,
    makes,
    report,
    settlements,
    worker_processes,
    worker_receipts,
)

from quire.core.errors import QuireError
from quire.dispatch.nodes import NodeCandidates, NodePool
from quire.dispatch.transports.local import kill_script
from quire.settings.schema import Fleet, Node

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("ssh")]

A, B = SSH_NODES = [{"id": name, "host": name} for name in ("node-a", "node-b")]
SLEEP = calls("bash", command="sleep 300")
QUICK = {"silenceMs": 6_000}


@pytest.fixture(scope="module")
def hosts():
    with open_lab(ssh=True) as lab:
        yield lab


@pytest.fixture
def lab(hosts):
    yield hosts
    hosts.plug("a", up=True)


def nodes_of(rig):
    return [receipt["worker"]["commission"]["node"]["id"] for receipt in worker_receipts(rig)]


def node_findings(rig):
    findings = json.loads(rig.quire("doctor", "--json", expect=0).stdout)["findings"]
    return [f"{each['level']} {each['text']}" for each in findings if each["subject"] == "node"]


def test_a_worker_runs_on_its_node_with_its_key_and_none_of_the_environment(rig, lab, outside):
    need("bwrap")

    def command_lines(_):
        lines.extend(" ".join(p.info["cmdline"]) for p in processes())
        return calls("bash", command="sh look.sh")

    lines, script = [], {"LOOK": [command_lines, report("env")]}
    rig.put({"look.sh": f"env > env; touch {outside}/escaped"})
    auth = {"auth": {"apiKeyEnvVar": "LAB_KEY"}}
    os.environ |= {"LAB_KEY": "sk-for-the-lab", "ONLY_HERE": "1"}
    server = join_lab(rig, lab, [A | {"labels": ["gpu", "big"]}], (), script, target=auth)
    done = rig.quire("run", "--agent", "coder", "LOOK")
    (receipt,), given = worker_receipts(rig), rig.text("env").splitlines()
    assert "node node-a" in done.stderr
    assert receipt["worker"]["commission"]["node"] == {"kind": "ssh", **A}
    assert receipt["worker"]["settlement"]["attestation"]["host"] == "a"
    assert (receipt["sandbox"]["calls"], receipt["identity"]["host"]) == (
        {"bubblewrap": 1},
        "login",
    )
    assert server.last.headers["Authorization"] == "Bearer sk-for-the-lab"
    assert {"QUIRE_RESIDENCY=observe", "QUIRE_WORKER_LABELS=gpu,big"} < set(given)
    assert not [line for line in (*given, *lines) if "sk-for-the" in line]
    assert "ONLY_HERE=1" not in given
    assert not list(outside.iterdir())
    rig.quire("receipt", "verify", receipt["runId"])
    rig.quire("undo")
    assert not (rig.project / "env").exists()


def test_doctor_says_why_a_node_gets_no_work(rig, lab):
    hidden = f"unshare -m sh -c 'mount -t tmpfs none {rig.project}; exec {rig.entry}'"
    nodes = [
        A,
        {"id": "shut", "host": "b", "port": 9},
        {"id": "bare", "host": "b", "entry": "no-such-quire worker"},
        {"id": "copy", "host": "b", "entry": hidden},
        {"id": "blind", "host": "b", "entry": f"unshare -n {rig.entry}"},
    ]
    join_lab(rig, lab, nodes, (), {"X": [report()]}, checked=False)
    assert "unchecked. Run `quire doctor`" in rig.quire(*pinned("node-a"), expect=2).stderr
    fine, shut, bare, copy, blind = node_findings(rig)
    assert fine.startswith("ok node-a: a, ")
    assert "warning shut gets no work" in shut
    assert "Connection refused" in shut
    assert "no-such-quire: not found" in bare
    assert f"does not share {rig.project}" in copy
    assert "cannot reach the target lab" in blind
    assert "failed its check" in rig.quire(*pinned("shut"), expect=2).stderr
    assert "Did you mean `node-a`" in rig.quire(*pinned("nodea"), expect=2).stderr
    join_lab(rig, lab, [A | {"user": "root"}, *nodes[1:]], (), {"X": [report()]}, checked=False)
    rig.quire("run", "--agent", "coder", "X")
    assert nodes_of(rig) == ["local"]


def pinned(node, task="X"):
    return "run", "--agent", "coder", "--node", node, task


def test_work_is_spread_and_a_pin_waits_for_its_node(rig, lab):
    def when_all_have_come(_):
        wait_for(lambda: len(asked_by_workers(server, "FREE")) == 3)
        return report()

    main = [
        calls("dispatch", tasks=["FREE"] * 3),
        calls("dispatch", tasks=["PINNED"] * 2, node="NODE-B"),
    ]
    scripts = {"FREE": [when_all_have_come], "PINNED": [report()]}
    server = join_lab(rig, lab, [node | {"maxWorkers": 1} for node in SSH_NODES], main, scripts)
    rig.quire("run", "Go.")
    assert sorted(nodes_of(rig)[:3]) == ["local", "node-a", "node-b"]
    one, two = worker_receipts(rig)[3:]
    assert nodes_of(rig)[3:] == ["node-b"] * 2
    assert one["endedAt"] < two["startedAt"]


@pytest.mark.parametrize(
    ("node_candidates", "failed", "load", "chosen"),
    [
        (NodeCandidates(("a", "b", "local")), (), {}, "a"),
        (NodeCandidates(("a", "b", "local")), (), {"a": 1}, "b"),
        (NodeCandidates(("a", "b", "local")), (), {"a": 1, "b": 1}, "a"),
        (NodeCandidates(("a", "b", "local")), ("a",), {"b": 2}, "local"),
        (NodeCandidates(("b",), True), (), {"b": 2}, None),
        (NodeCandidates(("b",), True), ("b",), {}, "b"),
        (NodeCandidates(("b", "a", "local"), True), (), {"b": 2}, None),
        (NodeCandidates(("b", "a", "local"), True), ("b",), {}, "a"),
        (NodeCandidates(("off", "local")), (), {}, "local"),
    ],
)
def test_placement(monkeypatch, node_candidates, failed, load, chosen):
    monkeypatch.setattr(NodePool, "state", lambda _, n: "offline" if n.id == "off" else "online")
    fleet, pool = Fleet([Node(name, name) for name in ("a", "b", "off")]), NodePool(None, None)
    assert pool.place(fleet, node_candidates, failed, Counter(load)) == chosen
    with pytest.raises(QuireError, match="`off` is offline"):
        pool.place(fleet, NodeCandidates(("off",), True), failed, Counter(load))


def test_a_remote_worker_needs_approval_and_a_profile_pins_it(rig, lab):
    workers = {"profiles": {"far": {"node": "node-b"}}, "agentBindings": {"coder": "far"}}
    main, scripts = [calls("dispatch", task="X")], {"X": [report()]}
    join_lab(rig, lab, SSH_NODES, main, scripts, autonomy="auto-edit", workers=workers)
    assert "coder on lab/m (node node-b)" in rig.quire("run", "Go.").stderr
    assert not worker_receipts(rig)
    rig.quire("run", "--agent", "coder", "X")
    assert nodes_of(rig) == ["node-b"]


def test_the_users_master_connection_is_shared_and_left_open(rig, lab):
    node = A | {"user": "root"}
    with subprocess.Popen([*lab.on(), "ssh", "-MN", "node-a"], stderr=subprocess.DEVNULL) as master:
        wait_for((lab.folder / "mux-a").exists)
        keys = lab.folder / "user_key.pub"
        away = keys.rename(lab.folder / "away")  # so that no new connection can be made
        try:
            join_lab(rig, lab, [node], (), {"X": makes("x")})
            rig.quire(*pinned("node-a"))
            assert master.poll() is None
        finally:
            away.rename(keys)
            master.terminate()


@pytest.mark.parametrize("how", ["signal", "frozen", "killed"])
def test_nothing_is_left_on_the_node(rig, lab, how):
    join_lab(rig, lab, [A], (), {"X": [SLEEP]})
    with rig.start(*pinned("node-a")) as process:
        wait_for(rig.sleepers)
        if how == "frozen":
            worker_processes(rig)[0].suspend()
        process.send_signal(signal.SIGKILL if how == "killed" else signal.SIGTERM)
        process.communicate()
    wait_for(lambda: not (rig.sleepers() or worker_processes(rig)), 10)
    rig.quire("receipt", "list")
    assert rig.receipts[0]["outcome"] == ("interrupted" if how == "killed" else "cancelled")


def test_a_node_that_is_cut_off_stops_writing_before_its_work_begins_again(rig, lab):
    def script(_):
        if not rig.receipts:
            return [calls("bash", command="while echo half >> notes; do touch new; sleep .1; done")]
        found.append((rig.text("notes"), (rig.project / "new").exists(), rig.sleepers()))
        return makes("whole")

    found = []
    rig.put({"notes": "uncommitted\n"})
    join_lab(rig, lab, SSH_NODES, (), {"X": script}, fleet=QUICK)
    with rig.start("run", "--agent", "coder", "X") as process:
        wait_for((rig.project / "new").exists)
        lab.plug("a", up=False)
        cut = time.monotonic()
        said = process.communicate()[1]
    assert "Put back: new, notes." in said
    assert found[0] == ("uncommitted\n", False, [])
    assert asked_by_workers(rig.servers[0])[1].at > cut + 5
    assert [end["outcome"] for end in settlements(rig)] == ["stalled", "succeeded"]
    (hop,) = worker_receipts(rig)[1]["worker"]["commission"]["reroutes"]
    assert (hop["fromNode"], hop["toNode"], hop["attempt"]) == ("node-a", "node-b", 1)
    assert (hop["restored"], hop["left"]) == (["new", "notes"], [])
    assert Path(hop["kept"], "notes").read_text().startswith("uncommitted\nhalf\n")
    assert "from node-a to node-b" in rig.quire("receipt", "show").stdout
    rig.quire("undo")
    assert sorted(path.name for path in rig.project.iterdir()) == ["notes"]


def test_a_pin_is_kept_when_its_node_fails_and_two_failures_take_it_offline(rig, lab):
    main = [calls("dispatch", task="X", node="node-a"), calls("dispatch", task="X"), says("Ok.")]
    broken = f"sh -c 'test -e {rig.root}/broken || exec {rig.entry}'"
    join_lab(rig, lab, [A | {"entry": broken}, B], main, {"X": [report()]})
    (rig.root / "broken").touch()
    assert "`node-a` is offline" in rig.quire("run", "Go.").stderr
    assert nodes_of(rig) == ["node-a", "node-a", "node-b"]
    assert [end["outcome"] for end in settlements(rig)] == [*["spawn_failed"] * 2, "succeeded"]


def test_a_check_runs_on_a_node_in_its_sandbox(rig, lab, outside):
    need("bwrap")
    rig.commit({"Makefile": f"test:\n\thostname > host; ! touch {outside}/escaped\n"})
    main = [
        calls("verify", check="test"),
        calls("verify", check="test", node="node-a"),
        calls("verify", check="test", node="local"),
    ]
    checks = {"checksNode": "node-b"}
    server = join_lab(rig, lab, SSH_NODES, main[:2], fleet=checks, autonomy="auto-edit")
    rig.quire("run", "Go.")
    usual, other = server.last.results
    assert usual.startswith("test passed on node-b")
    assert other.startswith("Denied")
    assert rig.text("host") == "b\n"
    (receipt,) = rig.receipts
    assert (receipt["checks"][0]["passed"], receipt["sandbox"]["calls"]) == (
        True,
        {"bubblewrap": 1},
    )
    join_lab(rig, lab, SSH_NODES, main[2:], fleet=checks, checked=False)
    rig.quire("run", "Go.")
    assert rig.text("host") == "login\n"


def test_what_a_check_destroys_on_a_node_is_undone_with_the_turn(rig, lab):
    need("bwrap")
    rig.commit({"Makefile": "test:\n\trm out/old; echo 2 > out/kept\n", ".gitignore": "out/\n"})
    rig.put({"out/old": "0\n", "out/kept": "1\n"})
    join_lab(rig, lab, [A], [calls("verify", check="test")], fleet={"checksNode": "node-a"})
    rig.quire("run", "Go.")
    assert rig.text("out/kept") == "2\n"
    rig.quire("undo")
    assert (rig.text("out/old"), rig.text("out/kept")) == ("0\n", "1\n")


@pytest.mark.parametrize(
    ("nodes", "said"),
    [
        ([{"id": "Local", "host": "a"}], "cannot be `Local`"),
        ([A, A], "nodes[1].id"),
        ([{"id": "a"}], "needs a `host`"),
        ([{"id": "a", "slurm": {"partion": "x"}}], "Did you mean `partition`"),
    ],
)
def test_a_node_that_is_declared_wrongly(rig, nodes, said):
    rig.configure(fleet={"nodes": nodes})
    assert said in rig.quire("run", "Go.", expect=2).stderr


@pytest.mark.parametrize("second", ["node-a", "node-b"])
def test_a_dead_workers_change_is_taken_back_and_a_living_ones_is_left(rig, lab, second):
    def script(name):
        wait = "test -e ../again || until [ -e ../go ]; do sleep 1; done"
        return [calls("bash", command=f"echo once >> {name}; {wait}"), report()]

    def both_have_begun():
        return (rig.project / "one").exists() and (rig.project / "two").exists()

    def first(request):
        if not rig.receipts:
            wait_for((rig.project / "two").exists)
        return script("one")

    tasks = [{"task": "ONE", "node": "node-a"}, {"task": "TWO", "node": second}]
    main, scripts = (
        [calls("dispatch", tasks=tasks, failover=True)],
        {"ONE": first, "TWO": script("two")},
    )
    server = join_lab(rig, lab, SSH_NODES, main, scripts, fleet=QUICK)
    with rig.start("run", "Go.") as process:
        wait_for(both_have_begun)
        lab.plug("a", up=False)
        wait_for(lambda: rig.receipts)
        rig.put({"../again": ""})
        wait_for(lambda: any(end["outcome"] == "succeeded" for end in settlements(rig)))
        rig.put({"../go": ""})
        process.communicate()
    assert (rig.text("one"), rig.text("two")) == ("once\n", "once\n")
    assert "perhaps half done" not in server.last.results[0]


def test_a_suspended_quire_does_not_blame_the_node(rig, lab):
    script = {"X": lambda _: [report()] if rig.receipts else [SLEEP]}
    join_lab(rig, lab, [A], (), script, fleet=QUICK)
    with rig.start("run", "--agent", "coder", "X") as process:
        wait_for(rig.sleepers)
        process.send_signal(signal.SIGSTOP)
        wait_for(lambda: not rig.sleepers())
        process.send_signal(signal.SIGCONT)
        process.communicate()
    assert settlements(rig)[0]["detail"] == "its lease ran out while Quire was suspended"
    assert nodes_of(rig) == ["node-a"] * 2


@pytest.mark.parametrize(
    ("group", "said"), [(0, "1 TERM"), (1, "1 TERM"), (2, "0 KILL"), (99, "1 TERM")]
)
def test_the_group_of_a_contained_worker_is_not_taken_for_all_processes(group, said):
    """With process ids and a session of its own, so that a wrong `kill` reaches nothing else."""
    need("bwrap", "ps")
    apart = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    apart += ["--unshare-pid", "--as-pid-1"]
    script = """setsid sleep 600 & until kill -0 -2; do :; done
    sh -c "$0"; status=$(($? > 0)); kill 2; wait 2; echo $status $(kill -l $?)"""
    argv = [*apart, "--new-session", "sh", "-c", script, kill_script(group, 0)]
    assert subprocess.run(argv, capture_output=True, text=True, check=True).stdout == f"{said}\n"


def test_doctor_names_a_pin_to_no_node(rig):
    rig.configure(fleet={"checksNode": "gpu"})
    assert "There is no node `gpu`" in rig.quire("doctor", expect=1).stdout


@pytest.mark.parametrize(("age", "is_killed"), [(0, True), (3_600, False)])
def test_a_group_that_is_newer_than_the_worker_is_not_killed(age, is_killed):
    need("ps")
    with subprocess.Popen(["sleep", "999"], start_new_session=True) as leader:
        done = subprocess.run(["sh", "-c", kill_script(leader.pid, age)])
        leader.terminate()
    assert (done.returncode == 0, leader.returncode == -signal.SIGKILL) == (is_killed, is_killed)
