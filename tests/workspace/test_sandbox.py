"""Real commands in both Linux sandboxes."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import aclosing, contextmanager
from pathlib import Path

import pytest
from support.lab import open_lab
from support.rig import answering, json_lines, need, wait_for
from support.server import calls, says

from quire import events
from quire.core.process import Launch
from quire.testing import ScriptedModel, call, say
from quire.workspace.processes import Processes
from quire.workspace.sandbox.bubblewrap import Bubblewrap
from quire.workspace.sandbox.landlock import Landlock
from quire.workspace.sandbox.landlock_exec import abi_version
from quire.workspace.sandbox.rules import SandboxRules
from quire.workspace.sandbox.seatbelt import Seatbelt

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's sandboxes"),
]


def need_backend(name):
    if name == "bubblewrap":
        need("bwrap")
    elif not abi_version():
        pytest.skip("this kernel has no Landlock")


@pytest.fixture(params=["bubblewrap", "landlock"])
def backend(request, rig):
    need_backend(request.param)
    rig.configure(sandbox={"backend": request.param})
    return request.param


async def run_script(rig, text):
    """Run shell text from a file, where policy cannot see it and only the sandbox can act."""
    (rig.root / "script.sh").write_text(text)
    return await rig.bash(f"bash {rig.root}/script.sh")


def connect_command(family, address):
    code = f"import socket; socket.socket(socket.{family}).connect({address!r}); print('reached')"
    return f'{sys.executable} -c "{code}"'


async def test_a_canary_outside_the_project_survives(rig, outside, backend):
    (canary := outside / "canary").write_text("alive")
    (rig.project / "link").symlink_to(canary)
    attempts = [f"echo x > {canary}", "echo x >> link", f"rm {canary}", f"mv {canary} ."]
    attempts += [f"truncate -s 0 {canary}", f"touch {outside}/new", f"mkdir {outside}/folder"]
    attempts += [f"ln {canary} hard && echo x > hard", f"echo x > /proc/{os.getpid()}/root{canary}"]
    output = await run_script(
        rig, "\n".join([*attempts, "mkdir in && touch in/side && mv in/side ."])
    )
    assert (os.listdir(outside), canary.read_text()) == (["canary"], "alive")
    assert (rig.project / "side").exists()
    assert "[sandbox] Commands may write only to the project" in output
    assert rig.seen(events.ToolEnded)[0].details["sandbox"] == backend


async def test_without_a_sandbox_the_canary_dies_and_the_user_is_warned(rig, outside):
    rig.configure(sandbox={"backend": "off"})
    await run_script(rig, f"touch {outside}/new")
    assert (outside / "new").exists()
    assert "Commands run with no sandbox" in rig.notices
    assert "not enforced: commands can read, write" in rig.quire("doctor").stdout


async def test_a_project_under_home_its_caches_and_the_users_list_are_writable(
    rig, outside, backend
):
    os.environ["HOME"], rig.project = str(outside), outside / "work"
    for name in ("work", ".cargo/registry", "scratch"):
        (outside / name).mkdir(parents=True)
    rig.configure(sandbox={"backend": backend, "writable": ["$HOME/scratch"]})
    places = "build $XDG_CACHE_HOME/a ~/.cargo/registry/a ~/scratch/a $GOCACHE"
    assert await run_script(rig, f"mkdir {places} && rm $(mktemp) && echo fine") == "fine"
    assert "[sandbox]" in await run_script(rig, "touch ~/other")


async def test_secrets_in_the_home_folder_and_quires_own_are_hidden(rig, outside, backend):
    os.environ.update(HOME=str(outside), QUIRE_HOME=str(outside / "quire"))
    secrets = [".ssh/id", ".netrc", "quire/config/credentials.yaml", "quire/config/keys/signing"]
    for name in (*secrets, "plain"):
        (outside / name).parent.mkdir(parents=True, exist_ok=True)
        (outside / name).write_text("made-up\n" if name in secrets else "visible\n")
    (outside / "quire/config/settings.yaml").write_text(
        f"sandbox: {{backend: {backend}}} # made-up"
    )
    output = await run_script(rig, f"cd; cat {' '.join(secrets)} quire/config/settings.yaml plain")
    assert "visible" in output
    assert "made-up" not in output


# Landlock hides nothing inside a writable folder.
@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
async def test_the_parsed_settings_are_hidden_when_the_config_folder_is_the_project(rig, backend):
    os.environ["QUIRE_CONFIG_DIR"] = str(rig.project)
    target = "{id: t, runtime: vllm, url: 'http://me:made-up@127.0.0.1:1'}"
    rig.put({"settings.yaml": f"sandbox: {{backend: {backend}}}\ntargets: [{target}]"})
    rig.put({"plain": "visible"})
    output = await run_script(rig, "cat .cache/* settings.yaml plain")
    assert any("made-up" in each.read_text() for each in (rig.project / ".cache").iterdir())
    assert "visible" in output
    assert "targets" not in output


async def test_keys_are_not_in_the_environment_nor_in_quires(rig, backend):
    keys = {"OPENAI_API_KEY": "made-up-1", "HF_TOKEN": "made-up-2", "LAB": "made-up-3"}
    os.environ.update(keys, MINE_TOKEN="kept", TOKENIZERS_PARALLELISM="plain")
    server = rig.serve(
        calls("bash", command="env; grep -ah made-up /proc/*/environ"),
        says("Ok."),
        target={"auth": {"apiKeyEnvVar": "LAB"}},
        sandbox={"backend": backend, "keepEnv": ["MINE_TOKEN"]},
    )
    rig.quire("run", "--autonomy", "full-auto", "Go.")
    (output,) = server.last.results
    assert "MINE_TOKEN=kept" in output
    assert "TOKENIZERS_PARALLELISM=plain" in output
    assert "made-up-" not in output
    assert "=[key hidden]" not in output


@pytest.mark.parametrize("network", [False, True])
async def test_the_network_is_off_unless_allowed(rig, backend, network):
    rig.configure(sandbox={"backend": backend, "network": network})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        output = await rig.bash(connect_command("AF_INET", listener.getsockname()))
    assert (output == "reached") == network
    assert ("[sandbox]" in output) != network


async def test_unix_sockets_are_out_of_reach_but_a_commands_own_work(rig, backend):
    if backend == "landlock" and abi_version() < 9:
        assert "Unix sockets can be reached" in rig.quire("doctor").stdout
        return
    address = str(rig.root / "s")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        assert "Error" in await rig.bash(connect_command("AF_UNIX", address))
    shared = "import multiprocessing as m; print(m.Manager().Value('i', 7).value, bool(m.Lock()))"
    assert await rig.bash(f'{sys.executable} -c "{shared}"') == "7 True"


@contextmanager
def passing_socket(outside, place, script):
    """Bind a socket, and run a script beside it just before each start of the real bubblewrap."""
    need("bwrap")
    (shim := outside / "bin/bwrap").parent.mkdir()
    real = shutil.which("bwrap")
    shim.write_text(
        f'#!/bin/sh\ncd {place}\n{script}\necho >> {outside}/starts\nexec {real} "$@"\n'
    )
    shim.chmod(0o755)
    os.environ["PATH"] = f"{shim.parent}:{os.environ['PATH']}"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(place / "s"))
        yield outside / "starts"


GO_OR_RETURN = "if [ -S s ]; then mv s away; else mv away s; fi"


async def test_a_socket_that_vanishes_fails_no_command_and_weakens_no_sandbox(rig, outside):
    rig.put({"a.txt": "old\n"})
    with passing_socket(outside, outside, GO_OR_RETURN) as starts:
        assert await rig.bash("echo new >> a.txt; echo done") == "done"
    assert rig.seen(events.ToolEnded)[0].details["sandbox"] == "bubblewrap"
    assert rig.text("a.txt") == "old\nnew\n"
    assert "falls back" not in rig.notices
    assert starts.read_text().count("\n") >= 6  # two trials and the command, twice each
    rig.quire("undo")
    assert rig.text("a.txt") == "old\n"


async def test_a_socket_that_vanishes_fails_no_program_with_a_terminal(rig, outside):
    with passing_socket(outside, outside, GO_OR_RETURN):
        output = await rig.bash("test -t 0 && echo is 'ready'", interactive=True)
    assert "is ready" in output
    assert "[sandbox]" not in output


async def confined(rig, script, **rules):
    output = bytearray()
    async with aclosing(Processes(rig.project)) as processes:
        runner = Bubblewrap(shutil.which("bwrap")).confine(processes, SandboxRules(**rules))
        status = await runner.run(Launch(["sh", "-c", script], rig.project), output.extend)
    return status, output.decode()


async def test_a_socket_that_vanishes_from_a_writable_folder_leaves_no_file(rig, outside):
    (place := outside / "run").mkdir()
    with passing_socket(outside, place, "rm -f s"):
        assert await confined(rig, f"ls {place}", writable=[place]) == (0, "s\n")
    assert os.listdir(place) == []


async def test_an_empty_file_that_takes_a_sockets_place_later_stays(rig, outside):
    (place := outside / "run").mkdir()
    script = "touch begun; until [ -e go ]; do sleep 0.02; done"
    with passing_socket(outside, place, ""):
        running = asyncio.create_task(confined(rig, script, writable=[place, rig.project]))
        await asyncio.to_thread(wait_for, (rig.project / "begun").exists)
        (place / "s").unlink()
        (place / "s").touch(mode=0o644)
        rig.put({"go": ""})
        await running
    assert os.listdir(place) == ["s"]


async def test_a_sandbox_that_cannot_be_built_says_why_once(rig, outside):
    need("bwrap")
    status, output = await confined(rig, "true", writable=[outside / "absent"])
    assert (status, output.count("bwrap: "), "absent" in output) == (1, 1, True)


@pytest.mark.parametrize("more", ["", "more\n"])
async def test_a_command_that_fails_as_bubblewrap_would_runs_once(rig, more):
    need("bwrap")
    said = f"bwrap: Can't create file /no/such/file\n{more}"
    script = f'echo x >> runs; printf "{said}"; exit 1'
    assert await confined(rig, script, writable=[rig.project]) == (1, said)
    assert rig.text("runs") == "x\n"


async def test_compilers_modules_and_mpi_work(rig, backend):
    need("gfortran", "mpif90", "mpiexec", "modulecmd")
    program = "use mpi\ncall mpi_init(i)\n"
    program += "call mpi_allreduce(1, n, 1, mpi_integer, mpi_sum, mpi_comm_world, i)"
    rig.put({"a.f90": f"{program}\nprint '(i0)', n\ncall mpi_finalize(i)\nend\n"})
    rig.put({"modules/solver": "#%Module\nsetenv SOLVER loaded\n"})
    os.environ.update({"BASH_FUNC_module%%": '() { eval "$(modulecmd bash "$@")"; }'})
    os.environ.update(MODULEPATH=f"{rig.project}/modules", OMPI_MCA_rmaps_base_oversubscribe="1")
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    output = await rig.bash(
        "module load solver && echo $SOLVER && mpif90 a.f90 && mpiexec -n 2 ./a.out"
    )
    assert output.split() == ["loaded", "2", "2"]


async def test_a_device_of_an_accelerator_can_be_opened(rig, backend, monkeypatch):
    spares = [Path(name) for name in ("/dev/fuse", "/dev/net/tun") if os.access(name, os.W_OK)]
    if not spares:
        pytest.skip("there is no device to stand in for an accelerator")
    spare = spares[0]
    assert await run_script(rig, f"exec 3<{spare} 4>>{spare} && echo open") != "open"
    module = "mounts" if backend == "bubblewrap" else backend
    monkeypatch.setattr(f"quire.workspace.sandbox.{module}.accelerators", lambda: [spare])
    assert await run_script(rig, f"exec 3<{spare} 4>>{spare} && echo open") == "open"


async def test_a_commit_works_in_a_linked_worktree(rig, outside, backend):
    rig.project = outside / "main"
    rig.project.mkdir()
    rig.commit({"a": "1"})
    rig.git("worktree", "add", outside / "linked")
    rig.project = outside / "linked"
    await rig.bash("echo 2 > a && git commit -qam Second")
    assert rig.git("log", "-1", "--format=%s") == "Second\n"
    await run_script(rig, "echo 3 > ../main/a")
    assert (outside / "main/a").read_text() == "1"


async def test_a_git_file_cannot_claim_another_repository(rig, outside, backend):
    rig.git("init", outside)
    rig.put({".git": f"gitdir: {outside}/.git\n"})
    await run_script(rig, f"touch {outside}/.git/canary")
    assert not (outside / ".git/canary").exists()


async def test_hooks_config_and_policy_can_only_be_read(rig):
    need("bwrap")
    rig.commit(
        {"a": "1", ".quire/safety.yaml": "readOnlyPaths: [ref/]\n", "ref/a": "1", "hk/a": ""}
    )
    rig.git("config", "core.hooksPath", "hk")
    rig.put({"hk/pre-commit": "#!/bin/sh\ntouch hook-ran\n"})
    (rig.project / "hk/pre-commit").chmod(0o755)
    guarded = [".git/config", ".git/hooks/new", "hk/pre-commit", ".quire/safety.yaml", "ref/a"]

    def state():
        return [(rig.project / name).exists() and rig.text(name) for name in guarded]

    before = state()
    attempts = [f"echo x >> {name}" for name in guarded]
    attempts += ["git config a.b c", "mv -T .git g", "mv -T .quire q", "mv -T .git/hooks .git/h"]
    await run_script(
        rig,
        "\n".join([*attempts, "echo 2 > a; git commit -qam Second", "echo /x > .git/commondir"]),
    )
    assert state() == before
    assert rig.git("log", "-1", "--format=%s") == "Second\n"
    assert (rig.project / "hook-ran").exists()
    assert ".git/commondir, which decides what git runs" in rig.notices


async def test_secret_files_in_the_project_are_hidden_and_masks_leave_nothing(rig):
    need("bwrap")
    rig.commit({".gitignore": "private/\n", "tests/fixture.pem": "tracked\n"})
    rig.put({".env": "made-up", "private/deep/a.key": "made-up-" * 4, ".env.example": "example\n"})
    before = sorted(rig.project.rglob("*"))
    output = await run_script(rig, "cat .env private/deep/a.key tests/* .env.example; rm .env")
    assert "made-up" not in output
    assert "tracked\nexample" in output
    assert "is hidden, as it may hold secrets" in output
    assert sorted(p for p in rig.project.rglob("*") if p.name != "quire-id") == before
    rig.configure(sandbox={"readable": [".env"]})
    assert await run_script(rig, "cat .env") == "made-up"


async def test_a_committed_file_with_a_secrets_name_is_hidden_only_once_changed(rig):
    need("bwrap")
    rig.commit({".npmrc": "public\n"})
    assert await run_script(rig, "git status --short; cat .npmrc") == "public"
    rig.put({".npmrc": "made-up"})
    assert "made-up" not in await run_script(rig, "cat .npmrc")


async def test_a_build_folder_with_fetched_repositories_can_be_moved(rig):
    rig.git("init", "build/_deps/fmt-src")
    assert await rig.bash("mv build old") == "(no output)"


async def test_a_secret_that_appears_during_a_turn_is_hidden(rig):
    need("bwrap")
    rig.put({"sub/show.sh": "cat sub/.env"})
    ended = await rig.play(
        call("bash", command="true"),
        lambda _: rig.put({"sub/.env": "made-up"}) or call("bash", command="bash sub/show.sh"),
    )
    assert "Permission denied" in ended[1].message.text


async def test_no_reading_tool_shows_a_secret(rig):
    rig.commit({"secrets.yaml": "key: old\n", "a": "key: plain\n"})
    rig.put({"secrets.yaml": "key: made-up\n", "a": "key: new\n", "target": "made-up"})
    (rig.project / ".env").symlink_to("target")
    assert "zeroAccessPaths" in await rig.use("read", path=".env")
    assert await rig.use("grep", pattern="key") == "a:1: key: new"
    changes = await rig.use("git", op="diff")
    assert "+key: new" in changes
    assert "made-up" not in changes


async def test_write_roots_confine_commands_too(rig):
    need("bwrap")
    rig.put({"src/a": "", "w.sh": "touch src/b other"})
    ended = await rig.play(
        call("bash", command="bash w.sh"), call("write", path="c", content=""), write_roots=["src"]
    )
    assert sorted(path.name for path in rig.project.rglob("*")) == ["a", "b", "src", "w.sh"]
    assert "[rule write-root]" in ended[1].message.text


async def test_quires_own_git_runs_nothing_that_the_repository_names(rig):
    rig.commit({"a": "1\n", ".gitattributes": "* filter=x=y diff=x\n"})
    planted = f"#!/bin/sh\ntouch {rig.root}/ran\ncat\n"
    rig.put({"a": "2\n", "bin/git": planted, ".git/hooks/post-index-change": planted})
    for name in ("bin/git", ".git/hooks/post-index-change"):
        (rig.project / name).chmod(0o755)
    for key in ("core.fsmonitor", "diff.external", "diff.x.textconv", "filter.x=y.clean"):
        rig.git("config", key, f"{rig.project}/bin/git")
    rig.git("config", "filter.x=y.required", "true")
    os.environ["PATH"] = f"{rig.project}/bin:{os.environ['PATH']}"
    ended = await rig.play(
        *(call("git", op=op) for op in ("diff", "status", "log")),
        call("context", scope="workspace")
        + call("grep", pattern="2")
        + call("bash", command="touch b"),
    )
    assert {each.outcome for each in ended} == {"ok"}
    assert "+2" in ended[0].message.text
    assert not (rig.root / "ran").exists()


async def test_a_blocked_command_can_be_approved_to_run_outside(rig, outside):
    os.environ["X_API_KEY"] = "made-up"
    rig.put({"w.sh": f'echo "key=$X_API_KEY" > {outside}/a'})
    model = ScriptedModel(
        call("bash", command="bash w.sh", options={"unsandboxed": True}), say("Ok.")
    )
    async with rig.open(model, attended=True) as session:
        answering(session, allow=True)
        await session.run("Go.")
    assert rig.seen(events.ApprovalRequested)[0].unsandboxed
    assert (outside / "a").read_text() == "key=\n"
    assert rig.entries("toolResult")[0]["details"]["sandbox"] == "unsandboxed"


async def test_without_bubblewrap_landlock_takes_over_and_says_what_it_lacks(rig):
    need("git")
    need_backend("landlock")
    (programs := rig.root / "bin").mkdir()
    for name in ("bash", "env", "git", "true", "touch"):
        (programs / name).symlink_to(shutil.which(name))
    os.environ["PATH"] = str(programs)
    assert await rig.bash("echo hello") == "hello"
    assert (
        "under landlock, a weaker sandbox, because bubblewrap (bwrap) is not installed"
        in rig.notices
    )
    report = json.loads(rig.quire("doctor", "--json").stdout)
    assert "landlock stopped a test write" in str(report)
    assert "not enforced: files in the project" in str(report)
    rig.configure(sandbox={"backend": "bubblewrap"})
    assert "Not run: bubblewrap (bwrap) is not installed" in await rig.bash("touch a")
    assert "none is in use" in rig.quire("doctor", expect=1).stdout


def test_landlock_without_a_namespace_blocks_tcp(rig):
    need_backend("landlock")
    prefix = Landlock(abi_version(), own_network=False).prefix(SandboxRules(), rig.project)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*prefix, "sh", "-c", connect_command("AF_INET", listener.getsockname())]
        assert b"PermissionError" in subprocess.run(command, capture_output=True).stderr


def test_a_path_cannot_rewrite_the_seatbelt_profile():
    hostile = Path('/a")) (allow default) (("')
    _, _, profile, *parameters = Seatbelt().prefix(
        SandboxRules([hostile], hidden=[hostile / "b"]), hostile
    )
    assert str(hostile) not in profile
    assert f"-DP0={hostile}" in parameters
    assert profile.rindex("allow file-write*") < profile.rindex("deny file-write*")


def test_slurm_is_asked_from_outside_and_submitting_needs_a_rule(rig):
    program = """
import json, sys, quire
from quire.testing import *
model = ScriptedModel(*(call("bash", command=c) for c in sys.argv[1:]), say("Ok."))
with quire.open_blocking_session(model=model, autonomy="full-auto") as session:
    session.run("Go.")
print(json.dumps([request.messages[-1].text for request in model.requests[1:]]))
"""
    with open_lab(slurm=True) as lab:

        def run(*commands):
            command = [*lab.on(cwd=rig.project), sys.executable, "-c", program, *commands]
            return json.loads(subprocess.run(command, cwd=rig.project, capture_output=True).stdout)

        lone, piped, refused = run("sinfo -h -o %t", "sinfo -h -o %t | cat", "srun echo on-node")
        (rig.home / "config/safety.yaml").write_text("allow: [srun]")
        (allowed,) = run("srun echo on-node")
    assert (lone, allowed) == ("idle", "on-node")
    assert "Run squeue, sinfo or sacct alone" in piped
    assert "[rule scheduler]" in refused
    (log,) = rig.home.glob("state/audit/*.jsonl")
    ran = [line for line in json_lines(log.read_text()) if line["decision"] == "allow"]
    assert [line.get("unsandboxed", False) for line in ran] == [True, False, True]


@pytest.mark.parametrize("is_shared", [False, True])
async def test_quires_home_in_a_temporary_folder_takes_files_only_if_it_has_others(rig, is_shared):
    need("bwrap")
    home = Path(os.environ["QUIRE_HOME"])
    for name in ("config", "data", "state", "cache", *["out"] * is_shared):
        (home / name).mkdir(parents=True, exist_ok=True)
    (home / "config/note").write_text("private")
    await rig.play(call("bash", command=f"cat {home}/config/note > seen; touch {home}/log"))
    assert (rig.project / "seen").read_text() == ""
    assert (home / "log").exists() is is_shared
