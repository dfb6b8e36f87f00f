"""Reading contracts, and the order and the fold of their steps."""

import asyncio
import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.fleets import agent, code, contract, declare, loop

from quire.core.errors import UsageError
from quire.dispatch.context import ParentPermissions
from quire.dispatch.runner import PlanRunner
from quire.settings.schema import Settings
from quire.workflows import log
from quire.workflows.contract import read_contract
from quire.workflows.driver import ContractDriver
from quire.workflows.progress import WorkflowProgress
from quire.workflows.registry import read_registry

AGENT_CHECK = {"agent": "verifier", "scope": "readonly"}
WRITES = {"writes": ["src/"]}


def contract_from(folder, text):
    (path := Path(folder, "job.md")).write_text(text)
    return read_contract(path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (contract(agent("a", scop="x")), "step `a`: `scop` is unknown. Did you mean `scope`?"),
        (contract(agent("a", scope="all")), "step `a`: `scope` cannot be `all`"),
        (contract({"id": "a", "agent": "coder", "dependencies": []}), "`a`: `scope` is missing"),
        (contract({"agent": "coder"}), "step `number 1`: Object missing required field `id`"),
        (contract(agent("a", dependencies=None)), "write `dependencies: []`"),
        (contract("a"), "step `number 1`: Expected `object`"),
        (contract(agent("a"), agent("a")), "step `a`: `id` is also"),
        (contract(agent("../a")), "`id` must be"),
        (contract(loop("g"), agent("g.check.1")), "step `g.check.1`: `id` is one that a loop"),
        (contract(agent("a", "b")), "step `a`: `dependencies` has `b`, which is no step"),
        (contract(agent("a", "b"), agent("b", "a")), "circle: a → b → a"),
        (contract(agent("a", command="x")), "`command` does not go with `kind: agent`"),
        (contract(code("a"), version=1), "step `a`: `command` needs `version: 2`"),
        (contract(loop("a"), version=2), "`maxAttempts` needs `version: 3`"),
        (contract(agent("a", **WRITES)), "`writes` needs `version: 4`"),
        (contract(agent("a"), version=4), "step `a`: `writes` must list paths"),
        (contract(loop("a"), version=4), "step `a`: `repair.writes` must list paths"),
        (contract(agent("a", scope="readonly", **WRITES), version=4), "be left out"),
        *(
            (contract(agent("a", writes=[entry]), version=4), f"`writes` cannot have `{entry}`")
            for entry in ("*.c", "/etc", "../x", ".", "a//b", "a\\b")
        ),
        (contract(agent("a", writes=["x"] * 33), version=4), "over 32 entries"),
        (contract(loop("a", maxAttempts=6)), "step `a`: `maxAttempts`: Expected `int` <= 5"),
        (contract(loop("a", repair={"kind": "code"})), "`repair.kind` cannot be `code`"),
        (contract(agent("a"), code("c", commitFrom=["a"])), "step `c`: `commitFrom` has `a`"),
        (contract(agent("a"), budgetUsd=0), "`budgetUsd`"),
        (contract(agent("a"), version=5), "Upgrade Quire"),
        (contract(agent("a"), body=""), "then the task"),
        (contract(), "`steps`"),
    ],
)
def test_a_fault_is_named_by_file_step_and_key(tmp_path, text, said):
    with pytest.raises(UsageError) as caught:
        contract_from(tmp_path, text)
    assert str(caught.value).startswith(str(tmp_path / "job.md"))
    assert said in str(caught.value)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("{argv: make test}", "must be a list of words"),
        ("{argv: [git, commit, -m, {{commitMessage}}]}", "commands.yaml"),
        ("{argv: [echo, 1.10]}", "Quote any"),
        ("{argv: [echo, '-m={{commitMessage}}']}", "as a word of its own"),
        ("{argv: [echo, '{{task}}']}", "no placeholder but"),
        ("{argv: [make], cwd: ../other}", "command `x`: `cwd` must be"),
        ("{argv: [make], env: [A=1]}", "without values"),
        ("{argv: [make], timeoutMs: 5}", "`timeoutMs`"),
    ],
)
def test_a_fault_in_a_command(rig, entry, said):
    rig.put({".quire/fleets/commands.yaml": f"version: 1\ncommands:\n  x: {entry}\n"})
    with pytest.raises(UsageError, match=said):
        read_registry(rig.project)


def test_a_contract_as_people_save_it(tmp_path):
    clean = contract_from(
        tmp_path, text := contract(agent("a"), loop("g", "a"), body="Do\n{{ x }}.")
    )
    typed = text.replace("maxAttempts", "MAXATTEMPTS").replace("readonly", "ReadOnly")
    (tmp_path / "job.md").write_bytes(f"\ufeff\n{typed}\n\n".replace("\n", "\r\n").encode())
    found = read_contract(tmp_path / "job.md")
    assert (found.steps, found.task({"x": "{{x}}\\1"})) == (clean.steps, "Do\n{{x}}\\1.")


@pytest.mark.system
@pytest.mark.parametrize(
    ("text", "words", "said"),
    [
        (contract(agent("a"), agent("b", "a", agent="codr")), (), "step `b`: `agent`: There is no"),
        (contract(agent("a"), code("tset", "a")), (), "step `tset`: `command`: `tset` is not in"),
        (contract(agent("a"), agent("b", "a", node="far")), (), "step `b`: `node`: There is no"),
        (contract(agent("a"), code("test", "a", commitFrom=["a"])), (), "`commitFrom` needs"),
        (contract(agent("a"), body="{{x}} {{y}} {{z}}"), ("--var", "y=1"), "values for x, z"),
        (contract(agent("a")), ("--var", "y"), "--var y=TEXT"),
        (contract(agent("a"), body="{{x}}"), ("--var", "x= "), "values for x"),
        (contract(agent("a", writes=[".quire"]), version=4), (), "Write `.quire/`"),
        (contract(agent("a"), budgetUsd=6), (), "`budgetUsd` is over"),
        (contract(agent("a")), ("--autonomy", "read-only"), "step `a`: `scope` is workspace"),
        (contract(agent("a")), ("--resume",), "No run of `job`"),
    ],
)
def test_a_contract_that_will_not_do_starts_nothing(rig, text, words, said):
    server = rig.serve()
    declare(rig, text, test="true")
    assert said in rig.quire("fleet", "run", "job", *words, expect=2).stderr
    assert not server.requests
    assert not rig.receipts
    assert not (rig.home / "state/fleet-runs").exists()


@pytest.mark.system
def test_list_and_dry_run(rig):
    def listed():
        fleets = json.loads(rig.quire("fleet", "list", "--json").stdout)["fleets"]
        return {each["name"]: f"{each['source']} {each['state']}" for each in fleets}

    server = rig.serve()
    assert listed() == {
        "build-review": "builtin valid",
        "build-test": "builtin setup",
        "sdlc": "builtin setup",
    }
    steps = agent("a", **WRITES), code("tidy", **WRITES), loop("g", "a", repair=WRITES)
    declare(rig, contract(*steps, version=4), tidy="touch ran")
    rig.put({"Makefile": "test:\n\ttrue\n"})
    plan = rig.quire("fleet", "run", "job", "--dry-run").stdout
    assert [line.split()[:2] for line in plan.splitlines()[1:6]] == [
        ["0", "a"],
        ["1", "tidy"],
        ["1", "g.check.1"],
        ["2", "g.repair.1"],
        ["3", "g.check.2"],
    ]
    assert "coder on lab/m" in plan
    assert "make test" in plan
    assert not server.requests
    assert not (rig.project / "ran").exists()
    rig.put({".quire/fleets/sdlc.md": "Nothing."})
    assert listed() | {"build-review": ""} == {
        "build-review": "",
        "build-test": "builtin valid",
        "sdlc": "project invalid",
        "job": "project setup",
    }
    assert "quire trust" in rig.quire("fleet", "run", "job", expect=2).stderr


@st.composite
def plans(draw):
    steps = []
    for number in range(draw(st.integers(1, 6))):
        after = draw(st.sets(st.sampled_from([s["id"] for s in steps]))) if steps else ()
        kind = draw(st.sampled_from([agent, code, loop]))
        more = (
            {"maxAttempts": draw(st.integers(1, 3)), "check": AGENT_CHECK} if kind is loop else {}
        )
        steps.append(kind(f"s{number}", *sorted(after), **more))
    policy = draw(st.sampled_from(["stop", "continue"]))
    return contract(*draw(st.permutations(steps)), onFailure=policy)


class Play:
    """Runs a contract with given results, and is interrupted after `most` tasks."""

    def __init__(self, job, failing, lines=(), most=99):
        self.lines, self.performed, self._failing, self._most = list(lines), [], failing, most
        self.progress = WorkflowProgress(job, lines)
        permissions = ParentPermissions(Settings(), Settings().orchestrator)
        context = SimpleNamespace(paths=None, permissions=lambda: permissions)
        self._runner = PlanRunner(context, job.compile(""), "user", "run")
        asyncio.run(ContractDriver(self._runner, self.progress, self, self._record).run())

    def _record(self, line):
        self.lines.append(line)
        self.progress.advance(line)

    async def perform(self, task):
        assert all(name in self.progress.ended for name in task.after)
        if len(self.performed) == self._most:
            self._runner.cancel()
            return log.TaskEnded(task.id, "canceled")
        self.performed.append(task.id)
        bad = "rejected" if task.part == "check" else "failed"
        return log.TaskEnded(task.id, bad if task.id in self._failing else "succeeded")


@given(text=plans(), data=st.data())
def test_a_resumed_run_ends_as_a_whole_one_and_repeats_nothing(tmp_path_factory, text, data):
    job = contract_from(tmp_path_factory.mktemp("job"), text)
    failing = data.draw(st.sets(st.sampled_from(list(job.tasks))))
    whole = Play(job, failing)
    cut = Play(job, failing, most=data.draw(st.integers(0, len(whole.performed))))
    rest = Play(job, failing, [*cut.lines, log.RunResumed()])
    assert max(Counter(cut.performed + rest.performed).values()) == 1
    assert rest.progress.has_succeeded == whole.progress.has_succeeded
    assert whole.progress.ended.keys() == job.tasks.keys()
    if job.header.on_failure == "continue" or whole.progress.has_succeeded:
        assert rest.progress.ended == whole.progress.ended
    if not failing:
        assert whole.progress.has_succeeded
