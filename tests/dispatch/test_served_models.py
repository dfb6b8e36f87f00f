"""Targets whose server is a Slurm job, seen from a laptop."""

import ast
import asyncio
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, aclosing, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from support.folders import FIXTURES
from support.lab import open_lab
from support.laptop import apart, slurm_node
from support.rig import json_lines, need, processes, wait_for
from support.weights import tiny_weights
from support.workers import settlements

from quire import UsageError
from quire.dispatch.serving import gateway
from quire.dispatch.serving.job import check_serve
from quire.dispatch.serving.launches import LaunchFile
from quire.dispatch.serving.tunnel import Tunnel
from quire.dispatch.transports import open_transport
from quire.settings.paths import Paths
from quire.settings.schema import Fleet, Node, Serve, Settings, Slurm, Target
from quire.workspace.processes import Processes

SERVER = FIXTURES.parent / "support/served.py"
NODES = Settings(fleet=Fleet([Node("hpc", slurm=Slurm()), Node("box", "box")]))


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"url": "host:1"}, "both `url` and `serve`"),
        ({"runtime": "openai"}, "cannot serve the runtime"),
        ({"serve": Serve("box", "x")}, "no scheduler"),
        ({"serve": Serve("local", "x")}, "no scheduler"),
        ({"serve": Serve("hcp", "x")}, "no node `hcp`"),
        ({"serve": Serve("hpc", " ")}, "empty"),
        ({"serve": Serve("hpc", "x --api-key $API_KEY")}, "as an argument"),
        ({"serve": Serve("hpc", 'x --api-key="${API_KEY}"')}, "as an argument"),
        ({"serve": Serve("hpc", "x --key \\\n  $API_KEY")}, "as an argument"),
        ({"serve": Serve("hpc", "apptainer run --env K=$API_KEY x")}, "as an argument"),
    ],
)
def test_settings_that_cannot_work_are_refused(fields, fault):
    target = Target(**{"id": "big", "runtime": "vllm", "serve": Serve("hpc", "x")} | fields)
    with pytest.raises(UsageError, match=fault):
        check_serve(NODES, target)


@pytest.mark.parametrize(
    "command", ["K=$API_KEY x", "x --api-key-file $API_KEY_FILE", "m --quiet\nK=$API_KEY x"]
)
def test_the_key_may_go_in_a_variable_or_a_file(command):
    serve = Serve(" HPC", command)
    assert check_serve(NODES, Target("big", "vllm", serve=serve)) == (serve, NODES.fleet.nodes[0])


def test_the_gateway_has_the_syntax_of_an_old_python_and_needs_no_package():
    tree = ast.parse(Path(gateway.__file__).read_text(), feature_version=(3, 6))
    modules = {each.module for each in tree.body if isinstance(each, ast.ImportFrom)}
    modules |= {each.names[0].name for each in tree.body if isinstance(each, ast.Import)}
    assert {name.partition(".")[0] for name in modules} <= sys.stdlib_module_names


def test_a_launch_of_version_1_is_read(rig):
    file = LaunchFile(Paths.from_environment(), "big")
    file.path.parent.mkdir(parents=True)
    file.path.write_bytes((FIXTURES / "served-model-v1.json").read_bytes())
    launch = file.load()
    node = Node("hpc", "login", workdir="~/quire", slurm=Slurm("gpu", time=240))
    assert (launch.job, launch.failures) == ("4711", 1)
    assert launch.runs("vllm serve m --port $PORT", node)


@pytest.mark.system
def test_a_project_cannot_serve_a_model_until_it_is_trusted(rig):
    target = {"id": "big", "runtime": "vllm", "serve": {"node": "hpc", "command": "x"}}
    rig.configure(fleet={"nodes": [{"id": "hpc", "slurm": {}}]})
    rig.put({".quire/settings.yaml": json.dumps({"targets": [target]})})
    assert "no target `big`" in rig.quire("run", "--target", "big", "Go.", expect=2).stderr
    assert "has no `serve`" in rig.quire("targets", "stop", "vllm", expect=2).stderr


@pytest.mark.system
async def test_no_request_is_left_waiting_as_a_tunnel_closes(rig):
    rig.put({"key": "made-up", "command": "exec sleep 600"})
    address = rig.project / "address"
    program = [sys.executable, gateway.__file__, rig.project, "60"]
    async with (
        aclosing(Processes(rig.project)) as runner,
        aclosing(Tunnel("made-up", 60)) as tunnel,
    ):
        with subprocess.Popen(program) as job, ExitStack() as stack:
            stack.callback(job.terminate)
            port = wait_for(lambda: address.exists() and address.read_text().split()[1:])[0]
            address.write_text(f"127.0.0.1 {port}\n")
            await tunnel.open(
                open_transport(NODES.fleet.nodes[0], rig.project, runner).login, str(address)
            )
        place = "127.0.0.1", int(tunnel.url.rpartition(":")[2])
        clients = []
        while not tunnel.is_closed:  # one for each step that the loop takes in closing it
            with suppress(ConnectionError):
                clients.append(client := socket.create_connection(place))
                client.sendall(b"POST / HTTP/1.1\r\nAuthorization: made-up\r\n\r\n")
                client.setblocking(False)
            await asyncio.sleep(0)
            time.sleep(0.002)
        assert clients
        for client in clients:
            with client, suppress(ConnectionError):
                reading = asyncio.get_running_loop().sock_recv(client, 1)
                assert await asyncio.wait_for(reading, 15) == b""


@pytest.fixture(scope="module")
def lab():
    with open_lab(ssh=True, slurm=True) as opened:
        yield opened


class Cluster:
    def __init__(self, rig, lab, workdir):
        self.rig, self.lab, self.workdir = rig, lab, workdir
        self.folder = workdir.with_name(f"{workdir.name}-files")
        self.folder.mkdir(parents=True)
        self.command = f"{sys.executable} {SERVER} {self.folder}"
        self.node = slurm_node(workdir)
        rig.launcher = lab.on(cwd=rig.project)

    def serve(self, command=None, *, idle=30, target=(), **settings):
        serve = {"node": "hpc", "command": command or self.command, "idleMinutes": idle}
        big = {"id": "big", "runtime": "openai-compat", "serve": serve, **dict(target)}
        self.rig.configure(targets=[big], fleet={"nodes": [self.node]}, **settings)

    def ask(self, *flags, expect=0):
        return self.rig.quire("run", *flags, "Go.", expect=expect)

    def job_of_worker(self, node):
        """Return the job that a worker asked. It fails, since its answer is no report."""
        (self.folder / "asked").unlink(missing_ok=True)
        said = self.ask("--agent", "coder", "--node", node, expect=1).stderr
        assert (self.folder / "asked").exists(), said
        return self.asked()

    def held_request(self):
        """Start a run, and return it with its job once the server has its request."""
        (self.folder / "hold").touch()
        (self.folder / "asked").unlink(missing_ok=True)
        return self.rig.start("run", "Go."), self.asked()

    def asked(self):
        file = self.folder / "asked"
        job = wait_for(lambda: file.exists() and file.read_text())
        file.unlink()
        return job

    @property
    def launch(self):
        return LaunchFile(Paths.from_environment(), "big").load()


@pytest.fixture
def cluster(rig, lab):
    with apart(rig, lab) as workdir:
        yield Cluster(rig, lab, workdir)


def end_all_jobs(lab):
    lab.run("scancel", "-uroot")
    wait_for(lambda: not lab.jobs)


def read_until(process, text):
    said = ""
    while text not in said:
        line = process.stderr.readline()
        assert line, said
        said += line
    return said


@pytest.mark.system
@pytest.mark.xdist_group("slurm")
class TestOnACluster:
    def test_one_job_is_shown_shared_kept_secret_and_stopped(self, rig, lab, cluster):
        cluster.serve()
        assert "not running" in rig.quire("targets", "--probe").stdout
        assert cluster.launch is None

        lab.run("scontrol", "update", "PartitionName=debug", "State=DOWN")
        (cluster.folder / "loading").touch()
        with rig.start("run", "Go.") as first, rig.start("run", "Go.") as second:
            read_until(first, "is queued as job")
            read_until(second, "is queued as job")
            first.send_signal(signal.SIGINT)
            assert re.search("is left to run.*quire targets stop big", first.communicate()[1])
            assert "is queued" in rig.quire("targets").stdout
            lab.run("scontrol", "update", "PartitionName=debug", "State=UP")
            read_until(second, "is loading: Reading the weights, with the key [hidden]")
            (cluster.folder / "loading").unlink()
            answer = second.communicate()[0]
        job, key = cluster.launch.job, cluster.launch.key
        assert (answer, lab.jobs) == (f"From job {job}\n", [f"{job} RUNNING"])

        assert key not in lab.run("scontrol", "show", "job", job)
        assert key not in lab.run("scontrol", "write", "batch_script", job, "-")
        assert not any(key in " ".join(each.info["cmdline"]) for each in processes())
        rig.put({"note.txt": f"It is {key} today.\n"})
        (cluster.folder / "show").write_text("note.txt")
        assert re.search(rf"(?s)It is .* today.*From job {job}", said := cluster.ask().stdout)
        assert key not in said
        files = [*rig.home.rglob("*"), *cluster.workdir.rglob("*")]
        holders = [each for each in files if each.is_file() and key.encode() in each.read_bytes()]
        assert [each.stat().st_mode & 0o777 for each in holders] == [0o600, 0o600]

        cluster.serve(f"{cluster.command} --other")
        assert f"still served by job {job}" in cluster.ask(expect=1).stderr
        cluster.serve()
        run, _ = cluster.held_request()
        assert rig.quire("targets", "stop", "big").stdout == f"Stopped job {job} on hpc.\n"
        assert "`big` was stopped" in run.communicate()[1]
        wait_for(lambda: not lab.jobs)
        assert cluster.launch is None

    def test_a_request_outlasts_its_tunnel_its_job_and_the_idle_limit(self, rig, lab, cluster):
        cluster.serve(idle=0.05)
        run, job = cluster.held_request()
        (ssh,) = [each for each in psutil.Process(run.pid).children() if each.name() == "ssh"]
        ssh.kill()
        assert cluster.asked() == job

        lab.run(
            "scontrol", "update", f"NodeName={lab.run('squeue', '-ho%B')}", "State=DOWN", "Reason=x"
        )
        later = cluster.asked()
        lab.run("scontrol", "update", "NodeName=a,b,c", "State=RESUME")
        wait_for(lambda: lab.run("squeue", "-ho%M", "-j", later) > "0:08")
        (cluster.folder / "hold").unlink()
        out, err = run.communicate()
        assert (out, later != job) == (f"From job {later}\n", True)
        assert "so another is started" in err

        wait_for(lambda: not lab.jobs)
        folder = cluster.workdir / "servers" / cluster.launch.name
        assert "Stopped after 0.05 idle minutes" in (folder / "log").read_text()
        assert list(folder.parent.iterdir()) == [folder]
        assert not (folder / "key").exists()

    def test_a_time_limit_is_outlasted_between_requests_and_in_a_reply(self, rig, lab, cluster):
        def run_out(job):
            lab.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
            state = ("squeue", "-h", "-t", "all", "-o%T", "-j", job)
            wait_for(lambda: lab.run(*state) == "TIMEOUT", 180)

        cluster.serve()
        (cluster.folder / "run").write_text("touch begun; until [ -e go ]; do sleep .1; done")
        with rig.start("run", "--json", "--autonomy", "full-auto", "Go.") as run:
            wait_for((rig.project / "begun").exists)
            (cluster.folder / "stall").touch()
            run_out(first := cluster.asked())
            rig.put({"go": ""})
            assert any("HALF OF A REPLY" in line for line in run.stdout)
            run_out(second := cluster.asked())
            said = run.stdout.read() + run.stderr.read()
        assert run.returncode == 0, said
        assert len({first, second, third := cluster.asked()}) == 3
        assert f"Job {second} on hpc has ended (TIMEOUT), so another is started" in said
        stored = json.dumps(stored_messages(rig))
        assert (f"From job {third}" in stored, "HALF" in stored) == (True, False)

    def test_a_command_that_fails_is_not_submitted_for_ever(self, rig, lab, cluster):
        cluster.serve("echo No such weights; exit 3")
        for _ in range(3):
            said = cluster.ask(expect=1).stderr
            assert said.count("Submitted") == 1
            assert "No such weights\nquire: The command exited with 3" in said
        assert "3 in a row" in (said := cluster.ask(expect=1).stderr)
        assert "Submitted" not in said

        cluster.serve(f"{cluster.command} $API_KEY")
        assert "the key is in a command line" in cluster.ask(expect=1).stderr
        cluster.node["slurm"]["partition"] = "none"
        cluster.serve()
        assert "invalid partition" in cluster.ask(expect=1).stderr.lower()

    def test_the_doctor_runs_no_job_on_a_node_that_only_serves(self, rig, lab, cluster):
        target = {"id": "big", "runtime": "vllm", "serve": {"node": "GPU", "command": "x"}}
        nodes = [cluster.node, cluster.node | {"id": "gpu"}]
        rig.configure(targets=[target], fleet={"nodes": nodes})

        def jobs_of_doctor(*flags):
            before = set(lab.run("squeue", "-h", "-t", "all", "-o", "%i").split())
            rig.quire("doctor", *flags)
            return len(set(lab.run("squeue", "-h", "-t", "all", "-o", "%i").split()) - before)

        assert [jobs_of_doctor(), jobs_of_doctor("--all-nodes"), jobs_of_doctor()] == [1, 2, 2]

    @pytest.mark.parametrize("has_copy", [True, False])
    def test_a_worker_that_keeps_its_own_model_queued_gives_up(self, rig, lab, request, has_copy):
        if has_copy:
            cluster = request.getfixturevalue("cluster")
        else:
            request.addfinalizer(lambda: end_all_jobs(lab))
            cluster = Cluster(rig, lab, rig.root / "unused")
            cluster.node = {"id": "hpc", "slurm": {}}
        rig.commit({"a.txt": "a\n"})
        cluster.node["slurm"] |= {"nodes": 2, "args": ["--exclusive"]}
        known = {"defaultModel": "m", "capabilities": {"contextWindow": 40_000}}
        cluster.serve(target=known, retry={"firstTokenMs": 2_000})
        rig.quire("doctor")
        said = cluster.ask("--agent", "coder", "--node", "hpc", expect=1).stderr
        assert "each may be waiting for the other" in said
        assert [end["code"] for end in settlements(rig)] == ["model_queued"]
        wait_for(lambda: lab.jobs == [f"{cluster.launch.job} RUNNING"])

    def test_a_server_that_crashes_on_a_request_is_given_up(self, lab, cluster):
        (cluster.folder / "crash").touch()
        cluster.serve()
        said = cluster.ask(expect=1).stderr
        assert said.count("Submitted") == 3
        assert re.search("(?s)lost 3 times.*CUDA out of memory", said)

    def test_a_worker_in_a_copy_on_a_node_uses_it_through_the_laptop(self, rig, cluster):
        rig.commit({"a.txt": "a\n"})
        cluster.serve(target={"defaultModel": "m", "capabilities": {"contextWindow": 40_000}})
        rig.quire("doctor")
        assert cluster.launch is None
        assert cluster.job_of_worker("hpc") == cluster.launch.job

    def test_a_worker_and_the_background_model_use_it_from_a_login_node(self, rig, lab, request):
        request.addfinalizer(lambda: end_all_jobs(lab))
        cluster = Cluster(rig, lab, rig.root / "unused")
        cluster.node = {"id": "hpc", "slurm": {}}
        known = {"defaultModel": "m", "capabilities": {"contextWindow": 40_000}}
        memory = {"intervention": {"everyNTools": 1}}
        cluster.serve(target=known, background={"target": "big"}, memory=memory)
        rig.put({"note.txt": "x\n"})
        (cluster.folder / "show").write_text("note.txt")
        script = """if True:
            import asyncio, pathlib, quire, subprocess, sys
            async def main():
                async with quire.open_session(".") as session:
                    assert not subprocess.check_output(["squeue", "-h"])
                    print((await session.run("Go.")).text)
                    while not pathlib.Path(sys.argv[1], "reflected").exists():
                        await asyncio.sleep(0.05)
            asyncio.run(asyncio.wait_for(main(), 180))"""
        said = lab.run("env", "-C", str(rig.project), sys.executable, "-c", script, cluster.folder)
        assert said.endswith(f"From job {(job := cluster.asked())}")
        (cluster.folder / "show").unlink()
        rig.quire("doctor")
        for node in ("local", "hpc"):
            assert cluster.job_of_worker(node) == job
        assert cluster.launch.job == job

    @pytest.mark.skipif(not find_spec("xllamacpp"), reason="the `local` extra is not installed")
    async def test_the_recipe_for_llama_cpp_runs(self, rig, lab, cluster, request):
        need("llama-server")
        weights = await tiny_weights(rig, request)
        page = (FIXTURES.parents[1] / "docs/served-models.md").read_text()
        command = re.search("command: (llama-server .*)", page)[1]
        programs = Path(shutil.which("llama-server")).parent
        cluster.node["slurm"]["setup"] = [f"export PATH={programs}:$PATH LLAMA_ARG_THREADS=1"]
        cluster.serve(
            command.replace("~/models/coder.gguf", str(weights)),
            target={"runtime": "llamacpp", "capabilities": {"small": True}},
            defaults={"maxTokens": 8},
        )
        with rig.start("run", "--json", "--autonomy", "read-only", "Say hello.") as run:
            said = run.communicate()[1]
        replies = stored_messages(rig)
        assert any(each.get("usage", {}).get("output") for each in replies), said
        (row,) = json.loads(rig.quire("targets", "--json").stdout)["targets"]
        assert row["job"].startswith(f"job {cluster.launch.job} on hpc is running")
        assert [each["windowOrigin"] for each in row["models"]] == ["discovered"]

        host = lab.run("squeue", "-ho%B", "-j", cluster.launch.job)
        (server,) = [each for each in processes() if str(weights) in each.info["cmdline"]]
        port = server.info["cmdline"][server.info["cmdline"].index("--port") + 1]
        keyless = f"""if True:
            from http.client import HTTPConnection
            (c := HTTPConnection("127.0.0.1", {port})).request("POST", "/v1/chat/completions", "1")
            print(c.getresponse().status)"""
        assert lab.run(sys.executable, "-c", keyless, host=host) == "401"


def stored_messages(rig):
    ledgers = rig.home.glob("state/sessions/*/*/current.jsonl")
    entries = (entry for each in ledgers for entry in json_lines(each.read_text()))
    return [entry["message"] for entry in entries if entry["kind"] == "message"]
