"""The end of a job starts a turn in the terminal."""

import pytest
from support.rig import wait_for
from support.server import calls, says
from support.tmux import Tmux

pytestmark = pytest.mark.system


def job(gate):
    command = f"until [ -e {gate} ]; do sleep 0.02; done; echo RESULT_OF_$(echo {gate})"
    return calls("bash", command=command, background=True)


def test_a_job_wakes_the_agent_unless_the_user_has_cancelled(rig):
    waits = calls("jobs", action="wait")
    script = job("one"), says("Started."), job("two"), waits, waits, says("Both are done.")
    server = rig.serve(*script, autonomy="full-auto")
    terminal = Tmux(rig)
    terminal.send("Run it.")
    terminal.expect("Started.")
    terminal.type("half a thought")
    rig.put({"one": ""})
    wait_for(lambda: len(server.requests) == 4)
    assert server.requests[2].messages[-1]["content"].endswith("RESULT_OF_one")
    terminal.expect("jobs wait")
    terminal.press("Enter")  # which ends the wait
    wait_for(lambda: len(server.requests) == 5)
    assert server.requests[4].messages[-1]["content"] == "half a thought"
    terminal.expect("jobs wait", 2)
    terminal.press("Escape")
    terminal.expect("ancelled")
    rig.put({"two": ""})
    terminal.expect("Job j2 ended, exit 0")
    terminal.send("How did it go?")
    terminal.expect("Both are done.")
    last = str(server.requests[5].messages[-2:])
    assert "How did it go?" in last
    assert "RESULT_OF_two" in last
