"""The Harbor adapter: its parts, and the whole under Harbor, which needs Python 3.12."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import msgspec
import psutil
import pytest
from support.rig import need, wait_for
from support.server import Server, calls, refuses, says

from quire.core.errors import UsageError
from quire.dispatch.build import package_files
from quire.evals.harbor import trial
from quire.evals.harbor.atif import to_atif
from quire.evals.harbor.wheel import write_wheel

KEY = "a-key-that-must-stay-out-of-every-log"
HARBOR = "harbor==0.26.0"
HERE = Path(__file__).parent


class Container:
    """The folders of a trial, which starts as the adapter starts it."""

    def __init__(self, root):
        self.folder, self.project, self.logs = (root / n for n in ("trial", "app", "logs"))
        for each in (self.folder, self.project, self.logs):
            each.mkdir()

    def start(self, *script, **own):
        self.server = Server(*script)
        own["target"] = {"capabilities": {"contextWindow": 32768}}
        settings = trial.trial_settings("openai/m", f"{self.server.url}/v1", True, own)
        order = trial.TrialOrder("Do it.", settings, KEY)
        (self.folder / "order.json").write_bytes(msgspec.json.encode(order))
        script = Path(trial.__file__).with_name("run.sh")
        words = ["bash", script, sys.executable, self.folder, self.logs]
        return subprocess.Popen(words, cwd=self.project)

    @property
    def log(self):
        return (self.logs / trial.EVENTS).read_bytes()


@pytest.fixture
def container(rig, tmp_path):
    made = Container(tmp_path)
    yield made
    made.server.close()
    shutil.rmtree(made.folder)


@pytest.fixture
def harbor(tmp_path):
    """The `bin` folder of an environment with Harbor and this Quire, from the package index."""
    need("uv", "curl")
    python = "--python", tmp_path / "bench/bin/python"
    for words in (
        ("venv", "--no-project", "--no-python-downloads", "--python", "3.12", tmp_path / "bench"),
        ("pip", "install", *python, HARBOR, "--editable", HERE.parents[1]),
    ):
        done = subprocess.run(["uv", "--system-certs", *words], capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"{HARBOR} cannot be installed: {done.stderr}")
    yield tmp_path / "bench/bin"
    shutil.rmtree(tmp_path / "bench")


@pytest.mark.system
def test_harbor_installs_the_agent_runs_a_task_and_scores_it(harbor, tmp_path):
    files = {
        "task/task.toml": 'version = "1.0"\n',
        "task/instruction.md": "Write the reward.",
        "task/environment/Dockerfile": "FROM scratch\n",
        "task/tests/test.sh": '#!/bin/bash\ncp reward "$HOST_ROOT/logs/verifier/reward.txt"\n',
        "quire.yaml": "\ufefftarget:\r\n  capabilities: {contextWindow: 32768}\r\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {k: v for k, v in os.environ.items() if k.startswith(("UV_", "SSL_"))} | {
        "PATH": f"{harbor}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "HOST_ROOT": str(tmp_path / "root"),
        "PYTHONPATH": str(HERE),
        "MY_KEY": KEY,
        "UV_SYSTEM_CERTS": "1",
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    with closing(Server(calls("bash", command="echo 1 >reward"), *[says("Done.")] * 3)) as server:
        command = (
            "harbor run -y -q -p task -o jobs -e host_environment:Host --ak config=quire.yaml "
            "--agent quire.evals.harbor.agent:QuireAgent --model openai/org/m "
            f"--api-key-name MY_KEY --base-url {server.url}/v1 --agent-setup-timeout-multiplier 9"
        )
        subprocess.run(command.split(), cwd=tmp_path, env=env, check=True)
    [path] = tmp_path.glob("jobs/*/*/result.json")
    result = json.loads(path.read_text())
    assert result["exception_info"] is None
    assert result["verifier_result"]["rewards"] == {"reward": 1}
    assert result["agent_result"]["n_input_tokens"] == 100 * len(server.requests)
    assert server.last.headers["Authorization"] == f"Bearer {KEY}"
    steps = json.loads((path.parent / "agent/trajectory.json").read_text())["steps"]
    assert steps[0]["message"] == "Write the reward."


@pytest.mark.system
def test_a_trial_changes_the_system_unasked_and_leaves_its_server_running(container, outside):
    Path.home().mkdir(exist_ok=True)
    (Path.home() / ".bashrc").write_text("export ACTIVE=testbed\n")
    run = container.start(
        calls("write", path=str(outside / "site.conf"), content="on\n"),
        calls("bash", command=f"echo $$ >{outside}/pid; exec sleep 999", background=True),
        calls("bash", command="echo $ACTIVE; env"),
        calls("ask_user", questions=[{"question": "Which?"}]),
        calls("dispatch", agent="scout", task="Look around."),
        *[says("Done.")] * 6,
    )
    assert run.wait() == 0
    assert (outside / "site.conf").read_text() == "on\n"
    assert psutil.Process(int((outside / "pid").read_text())).name() == "sleep"
    assert container.server.last.headers["Authorization"] == f"Bearer {KEY}"
    files = [*container.logs.iterdir(), *container.folder.rglob("*")]
    assert [f for f in files if f.is_file() and KEY.encode() in f.read_bytes()] == []

    found = to_atif(container.log, "m")
    step = [each for each in found["steps"] if each["source"] == "agent"][2]
    (result,) = step["observation"]["results"]
    assert result["source_call_id"] == step["tool_calls"][0]["tool_call_id"]
    assert "testbed\n" in result["content"]
    assert "Decide for yourself" in container.server.last.results[3]
    assert found["extra"]["status"] == "completed"
    cut = to_atif(container.log[:-20], "m")
    assert cut["extra"]["status"] == "killed"
    for each in (found, cut):
        assert each["final_metrics"]["total_prompt_tokens"] == 100 * len(container.server.requests)


@pytest.mark.system
def test_a_trial_may_delete_its_build(container):
    (container.project / "build/deep").mkdir(parents=True)
    run = container.start(calls("bash", command="rm -rf build"), *[says("Done.")] * 3)
    assert (run.wait(), (container.project / "build").exists()) == (0, False)


@pytest.mark.system
def test_a_trial_that_is_out_of_time_ends_its_command_and_keeps_its_counts(container):
    run = container.start(calls("bash", command="echo $$ >p; mv p pid; exec sleep 999"))
    wait_for((container.project / "pid").exists)
    (container.folder / "stop").touch()
    assert run.wait() == 0
    assert not psutil.pid_exists(int((container.project / "pid").read_text()))
    found = to_atif(container.log, "m")
    assert found["extra"]["status"] == "cancelled"
    assert found["final_metrics"]["total_completion_tokens"] == 10


@pytest.mark.system
@pytest.mark.parametrize(
    ("own", "status", "words"), [({}, 1, "no such key"), ({"autonomi": "x"}, 2, "autonomi")]
)
def test_a_trial_that_fails_says_why(container, own, status, words):
    assert container.start(refuses(401, "no such key"), **own).wait() == status
    said = (container.logs / "quire.txt").read_text()
    assert words in said
    assert "Traceback" not in said


@pytest.mark.parametrize(
    ("model", "url", "runtime"),
    [
        ("openai/a/b", "http://gpu:8000/v1", "openai-compat"),
        ("openai/a/b", "https://api.openai.com/v1", "openai"),
        ("openai/a/b", None, "openai"),
        ("hosted_vllm/a/b", "http://gpu:8000/v1", "vllm"),
    ],
)
def test_the_provider_names_the_runtime(model, url, runtime):
    (target,) = trial.trial_settings(model, url, True, {})["targets"]
    assert (target["runtime"], target["defaultModel"], target["url"]) == (runtime, "a/b", url)


def test_a_model_needs_a_provider():
    with pytest.raises(UsageError, match="RUNTIME/NAME"):
        trial.trial_settings("qwen", None, True, {})


def test_the_wheel_holds_this_quire_and_its_versions(tmp_path):
    with ZipFile(write_wheel(tmp_path)) as wheel:
        for name, path in package_files().items():
            assert wheel.read(f"quire/{name}") == path.read_bytes()
        assert "quire/docs/harbor.md" in wheel.namelist()
    assert f"msgspec=={msgspec.__version__}" in (tmp_path / "constraints.txt").read_text().split()
