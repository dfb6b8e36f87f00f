"""Checks on a node that shares no files, over real SSH and Slurm."""

import subprocess

import psutil
import pytest
from support.fleets import code, contract, declare, run_fleet
from support.lab import open_lab
from support.laptop import apart, slurm_node, ssh_node, work_from_laptop
from support.rig import need, wait_for
from support.server import calls

from quire.dispatch.copies.path_map import PathMap

CMAKE = """cmake_minimum_required(VERSION 3.10)
project(p C)
enable_testing()
add_executable(app main.c)
add_test(NAME runs COMMAND app)
"""
VALIDATION = """artifacts: [{path: out/u.txt, reference: ref.txt}]
validators: [sh sim.sh]
"""
TEST = calls("verify", check="test")


@pytest.fixture(scope="module")
def lab():
    with open_lab(ssh=True, slurm=True) as lab:
        yield lab


@pytest.fixture
def workdir(rig, lab):
    with apart(rig, lab) as workdir:
        yield workdir


def on_cluster(test):
    return pytest.mark.system(pytest.mark.xdist_group("slurm")(test))


def is_tested(rig):
    rig.quire("commit", "-am", "Change it")
    return "Tested-by" in rig.git("log", "-1")


@on_cluster
def test_a_check_is_one_job_with_a_build_of_its_own(rig, lab, workdir):
    need("cmake", "gcc")
    rig.commit({"CMakeLists.txt": CMAKE, "main.c": "int main() { return oops; }\n"})
    cache = f"CMAKE_HOME_DIRECTORY:INTERNAL={rig.project}\n"
    rig.put({"cmake-build-debug/CMakeCache.txt": cache, "cmake-build-debug/build.ninja": ""})
    main = [TEST, calls("bash", command="sed -i s/oops/0/ main.c"), TEST]
    server = work_from_laptop(rig, lab, [slurm_node(workdir)], main, fleet={"checksNode": "hpc"})
    before = lab.run("squeue", "-h", "-t", "all").splitlines()

    rig.quire("run", "Go.")

    failed, _, passed = server.last.results
    assert f"{rig.project}/main.c:1:" in failed
    assert str(workdir) not in failed
    assert passed.startswith("test passed on hpc")
    assert len(lab.run("squeue", "-h", "-t", "all").splitlines()) == len(before) + 2
    assert len([*workdir.glob("projects/*/*/*/build/app")]) == 1
    assert not (rig.project / "build").exists()
    assert is_tested(rig)


@on_cluster
def test_validation_gets_its_artifacts_and_undo_takes_back_what_came(rig, lab, workdir):
    simulation = "mkdir -p out; echo 1.5 >out/u.txt; hostname >>log.txt; rm -f old.txt\n"
    rig.commit({"validation.yaml": VALIDATION, "sim.sh": simulation, "ref.txt": "1.5\n"})
    rig.commit({".gitignore": "out/\n", "log.txt": "", "old.txt": "old\n"})
    validate = calls("verify", check="validation", node="far")
    spoil = calls("bash", command="echo 'rm -r out' >sim.sh")
    server = work_from_laptop(rig, lab, [ssh_node(workdir)], [validate, spoil, validate])

    rig.quire("run", "Go.")

    passed, _, failed = server.last.results
    assert passed.startswith("validation passed on far")
    assert "Merged from far: log.txt, old.txt" in passed
    assert "out/u.txt FAILED: it did not come from the node" in failed
    assert (rig.text("out/u.txt"), rig.text("log.txt")) == ("1.5\n", "b\n")
    rig.quire("undo")
    assert rig.git("status", "--short", "--ignored") == ""


@on_cluster
def test_no_pass_counts_for_a_stale_build_or_an_edit_made_meanwhile(rig, lab, workdir):
    need("gcc", "make")
    wait = "touch begun.o; until [ -e go.o ]; do sleep .1; done"
    rig.commit({"Makefile": f"test: app\n\t{wait}; ./app\napp:\n\tgcc a.c -o app\n", "a.c": ""})
    main = [calls("bash", command="echo 'int main() {}' >>a.c"), TEST]
    work_from_laptop(rig, lab, [ssh_node(workdir)], main, fleet={"checksNode": "far"})
    with rig.start("run", "Go.") as process:
        begun = wait_for(lambda: next(workdir.glob("projects/*/*/*/begun.o"), None))
        rig.put({"a.c": "int main() { return 1; }\n"})
        begun.with_name("go.o").touch()
        process.communicate()
    assert rig.entries("toolResult")[1]["outcome"] == "ok"
    assert not is_tested(rig)

    main = [calls("bash", command="echo >>a.c"), TEST]
    fleet = {"checksNode": "far"}
    server = work_from_laptop(rig, lab, [ssh_node(workdir)], main, fleet=fleet, checked=False)
    rig.quire("run", "Go.")
    assert "a.c is newer than what was built from it" in server.last.results[1]
    assert not is_tested(rig)


@on_cluster
def test_a_contract_s_check_and_what_can_go_wrong_on_the_way(rig, lab, workdir):
    rig.commit({"Makefile": "test:\n\thostname >host; echo 1 passed\n"})
    work_from_laptop(rig, lab, [ssh_node(workdir)], fleet={"checksNode": "far"})
    declare(rig, contract(code("test", scope="workspace")))
    run_fleet(rig)
    assert rig.text("host") == "b\n"

    def filling(_):
        lab.run("mount", "-t", "tmpfs", "-o", "size=64k", "none", f"{workdir}/projects", host="b")
        rig.put({"large.txt": "x" * 200_000})
        return TEST

    def without_git(_):
        lab.run("umount", f"{workdir}/projects", host="b")
        bashrc.write_text(f"{kept}PATH={tools}\n")
        return TEST

    def mended(_):
        bashrc.write_text(kept)
        rig.put({"Makefile": "test:\n\techo work >made; touch begun.o; sleep 999\n"})
        return TEST

    def again(_):
        rig.put({"Makefile": "test:\n\ttest ! -e made\n"})
        return TEST

    (tools := workdir / "tools").mkdir()
    subprocess.run(["ln", "-s", "/bin/sh", "/bin/cat", "/usr/bin/head", tools], check=True)
    kept = (bashrc := lab.folder / "home/.bashrc").read_text()
    main = [filling, without_git, mended, again]
    fleet = {"checksNode": "far", "silenceMs": 3_000}
    server = work_from_laptop(rig, lab, [ssh_node(workdir)], main, fleet=fleet, checked=False)
    with rig.start("run", "Go.") as process:
        wait_for(lambda: any(workdir.glob("projects/*/*/*/begun.o")))
        for child in psutil.Process(process.pid).children():
            if child.name() == "ssh":
                child.kill()
        process.communicate()

    full, no_git, dropped, passed = server.last.results
    assert "was not sent to far" in full
    assert f"Free some room in {workdir}" in full
    assert "git is not on the PATH" in no_git
    assert "The command did not finish on far" in dropped
    assert passed.startswith("test passed on far")
    assert "had changed made" in passed
    assert next(rig.home.glob("state/set-aside/*/made")).read_text() == "work\n"


@on_cluster
def test_a_command_has_the_project_s_paths_and_brings_back_its_outputs(rig, lab, workdir):
    rig.commit({".gitignore": "out/\n", "a.txt": "old\n"})
    rig.put({"a.txt": "new\n", ".env": "TOKEN=kept-on-the-laptop\n"})
    line = f"pwd; git diff {rig.project}/a.txt; mkdir out; ls -A | tee out/a.dat >out/b.log"
    main = [
        calls("bash", command=line, node="far", outputs=["out/*.dat"]),
        calls("bash", command="echo begun >>a.txt; sleep 999", node="far", timeout_ms=2_000),
    ]
    node = ssh_node(lab.folder / "home/.work")  # which the sandbox hides, but for the copy
    server = work_from_laptop(rig, lab, [node], main)

    rig.quire("run", "Go.")

    ran, stopped = server.last.results
    assert ran.startswith(f"{rig.project}\n")
    assert "-old\n+new\n" in ran
    assert ran.endswith("Outputs fetched: out/a.dat.")
    assert rig.text("out/a.dat").split() == [".git", ".gitignore", "a.txt", "out"]
    assert not (rig.project / "out/b.log").exists()
    assert "stopped after 2 s" in stopped
    assert rig.text("a.txt") == "new\nbegun\n"


@on_cluster
def test_the_user_s_path_rules_hold_for_commands_and_their_tasks(rig, lab, workdir):
    rig.commit({"fixed.txt": "fixed\n"})
    for name in ("patients/a", "servers/quire-serve-a/key", "open/a"):
        (workdir / name).parent.mkdir(parents=True)
        (workdir / name).write_text(f"text of {name}\n")
    line = f"cat {workdir}/patients/a {workdir}/servers/*/key {workdir}/open/a; echo x >fixed.txt"
    rig.put({"try.sh": f"{line}; cat fixed.txt"})
    main = [calls("bash", command="sh try.sh; srun sh try.sh", node="hpc")]
    server = work_from_laptop(rig, lab, [slurm_node(workdir)], main)
    rules = f"zeroAccessPaths: [{workdir}/patients]\nreadOnlyPaths: [{rig.project}/fixed.txt]"
    (rig.home / "config/safety.yaml").write_text(rules)

    rig.quire("run", "--autonomy", "full-auto", "Go.")

    said = server.last.results[0].splitlines()
    assert [each for each in said if each.startswith("text of")] == ["text of open/a"] * 2
    assert said.count("fixed") == 2


def test_paths_are_mapped_both_ways():
    paths = PathMap("/my/p", "/far/p")
    assert paths.there("cc -I/my/p/a '/my/p' x=/my/p.") == "cc -I/far/p/a '/far/p' x=/far/p."
    assert paths.there(others := "/my/p2 /my/p.old /x/my/p ~/my/p") == others
    output = b"/far/p/a.c:1 //far/far/p /far/"
    for size in range(1, len(output)):
        seen = bytearray()
        with paths.output_to(seen.extend) as sink:
            for at in range(0, len(output), size):
                sink(output[at : at + size])
        assert seen == b"/my/p/a.c:1 //far/my/p /far/"
