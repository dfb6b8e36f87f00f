import subprocess
import sys

import pytest
from support.folders import ROOT
from support.server import calls, says

pytestmark = pytest.mark.system


def test_the_wheel_gives_a_working_command_outside_the_checkout(rig):
    def run(*command):
        done = subprocess.run(command, cwd=rig.project, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    venv = rig.root / "venv"
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", rig.root / "dist", ROOT)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (wheel,) = (rig.root / "dist").glob("*.whl")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-compile",
        wheel,
    )
    server = rig.serve(
        calls("bash", command='echo "$PATH $VIRTUAL_ENV"'),
        calls("find", pattern="*"),
        calls("context", scope="docs", query="ledger"),
        says("Ok."),
    )
    activated = f". {venv}/bin/activate && quire run --autonomy full-auto Go."
    assert run("bash", "-c", activated) == "Ok.\n"
    assert str(venv) not in server.last.results[0]
    assert server.last.results[1] == "No paths."
    assert "[sessions.md]" in server.last.results[2]
    refused = subprocess.run(
        [venv / "bin/quire", "run", "--target", "embedded", "Go."], capture_output=True
    )
    assert b"`local` extra" in refused.stderr
