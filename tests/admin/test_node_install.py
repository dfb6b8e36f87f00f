"""`quire fleet install`, and what the doctor says of a node that lacks something."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import msgspec
import pytest
from msgspec.structs import replace
from support.lab import NODES, open_lab
from support.laptop import apart, slurm_node, ssh_node, work_from_laptop
from support.rig import wait_for
from support.server import calls
from support.workers import report, serve_dispatcher

from quire.admin.node_install import dependencies
from quire.admin.node_install.pythons import NodePython, choose_python, read_survey
from quire.core.errors import QuireError
from quire.dispatch.build import PACKAGE, build_id
from quire.settings.schema import Node, Slurm
from quire.workspace.processes import Processes

NODE = Node("hpc", "login", slurm=Slurm())
MAINFRAME = NodePython(
    "/usr/bin/python3", (3, 12, 1), "cpython", "", "Linux", "s390x", "glibc 2.28"
)


@pytest.fixture(scope="module")
def here():
    survey = ["/bin/sh", PACKAGE / "admin/node_install/survey.sh"]
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    return read_survey(subprocess.check_output(survey, env={"PATH": path}, text=True))[0]


def test_the_python_that_needs_no_download_is_chosen(here):
    old, newer = replace(here, version=(3, 6, 8)), replace(here, version=(3, 19, 0))
    assert dependencies.to_download(here) == []
    assert (
        choose_python(NODE, [old, newer, here], lambda p: len(dependencies.to_download(p))) == here
    )
    with pytest.raises(QuireError, match=r"is 3\.6\.8.* built without ssl.*module load python"):
        choose_python(NODE, [old, replace(here, lacks=("ssl",))], len)


def test_only_what_does_not_fit_is_downloaded_at_the_version_here():
    pins = dependencies.to_download(MAINFRAME)
    assert f"msgspec=={msgspec.__version__}" in pins
    assert not [pin for pin in pins if pin.startswith(("click", "h5py", "xllamacpp", "mypy"))]


def test_a_version_that_does_not_support_the_nodes_python_is_not_pinned(here):
    pins = dependencies.to_download(replace(here, version=(3, 9, 0)))
    assert "numpy<3,>=2" in pins


@pytest.mark.system
@pytest.mark.parametrize("tool", ["pip", "uv"])
async def test_wheels_for_the_node_come_through_pip_or_uv(tmp_path, monkeypatch, tool):
    python = replace(MAINFRAME, machine="aarch64")
    if tool == "uv":
        monkeypatch.setattr(dependencies, "find_spec", lambda _: None)
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.defpath}")
    for name in ("PIP_FIND_LINKS", "UV_FIND_LINKS"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("UV_CONFIG_FILE", str(config := tmp_path / "uv.toml"))
    config.write_text("no-index = true\nno-cache = true\n")
    for glibc in (28, 34):
        tag = f"cp312-cp312-manylinux_2_{glibc}_aarch64"
        with ZipFile(tmp_path / f"fast-1.0-{tag}.whl", "w") as wheel:
            wheel.writestr("fast.py", str(glibc))
            info = "fast-1.0.dist-info"
            wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: fast\nVersion: 1.0\n")
            wheel.writestr(
                f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n"
            )
            wheel.writestr(f"{info}/RECORD", "fast.py,,\n")
    runner = Processes(tmp_path)
    try:
        await dependencies._download(python, ["fast==1.0"], tmp_path / "got", runner)
        assert (tmp_path / "got/fast.py").read_text() == "28"
        with pytest.raises(QuireError, match=r"C library, glibc 2\.17, is older"):
            await dependencies._download(
                replace(python, libc="glibc 2.17"), ["fast==1.0"], tmp_path / "none", runner
            )
    finally:
        await runner.aclose()
    assert "its processor, s390x" in dependencies.explain_download(MAINFRAME, "No match")


@pytest.mark.parametrize("workdir", ["", " ", "/", "~", "$HOME/", ".", "../x", "./x", "~bob/x"])
def test_a_workdir_must_be_a_folder_of_its_own(workdir):
    with pytest.raises(ValueError, match="must name a folder of its own"):
        Node("n", "h", workdir=workdir)


@pytest.fixture(scope="module")
def lab():
    with open_lab(ssh=True, slurm=True) as opened:
        yield opened


@contextmanager
def mounted(lab, folder, hosts=NODES, size="1g"):
    for host in hosts:
        lab.run("mount", "-t", "tmpfs", f"-osize={size}", "none", str(folder), host=host)
    try:
        yield
    finally:
        for host in hosts:
            lab.run("umount", "-l", str(folder), host=host)


def findings(rig):
    found = json.loads(rig.quire("doctor", "--json").stdout)["findings"]
    return [each for each in found if each["subject"] == "node"]


def edited_quire(folder):
    """Return the environment of a Quire with one line more than this one."""
    shutil.copytree(PACKAGE, folder / "quire", ignore=shutil.ignore_patterns("docs"))
    (folder / "quire/more.py").write_text(f"# {folder}\n")
    return os.environ | {"PYTHONPATH": str(folder)}


@pytest.mark.system
@pytest.mark.xdist_group("slurm")
def test_an_install_is_offered_made_replaced_and_removed(rig, lab):
    with apart(rig, lab) as workdir, mounted(lab, sys.prefix):
        work_from_laptop(rig, lab, [slurm_node(workdir)], checked=False)
        (missing,) = findings(rig)
        assert "not installed there. Run `quire fleet install hpc`" in missing["text"]
        ours, theirs = os.openpty()
        os.write(ours, b"y\n")
        with rig.start("doctor", stdin=theirs, stdout=theirs) as doctor:
            assert doctor.stderr.read() == "Install this Quire on hpc now? [y/N]: "
        screen = os.read(ours, 1 << 16).decode()
        os.close(ours), os.close(theirs)
        assert f"Build {build_id()} of Quire is now at" in screen, screen
        (first,) = (installs := workdir / "quire/installs").iterdir()
        assert len((first / "files").read_text().splitlines()) < 2_000
        assert not list(first.glob("libs/h5py*"))
        every = (
            "import quire.worker.delegate, quire.extensions.mcp_client, quire.dispatch.build\n"
            "import genai_prices, markdownify, ruamel.yaml, rich.syntax, tree_sitter_fortran\n"
            "print(quire.dispatch.build.build_id())"
        )
        assert lab.run(str(first / "bin/python"), "-Ic", every, host="a") == build_id()
        assert "0.1" in lab.run(str(workdir / "quire/bin/quire"), "--version", host="a")
        assert "was already" in rig.quire("fleet", "install", "HPC").stdout

        newer = edited_quire(rig.root / "newer")
        assert "its Quire is stale" in rig.quire("doctor", env=newer).stdout
        lab.run("sbatch", "--hold", "--job-name=quire-waiting", "--wrap=true")
        assert "Kept 1 old install" in rig.quire("fleet", "install", "hpc", env=newer).stdout
        (second,) = set(installs.iterdir()) - {first}
        assert (second / "libs/python.zip").samefile(first / "libs/python.zip")
        assert "gets no work" not in findings(rig)[0]["text"]
        lab.run("scancel", "--name=quire-waiting")
        wait_for(lambda: not lab.jobs)
        assert "Removed 1 old" in rig.quire("fleet", "install", "hpc", env=newer).stdout
        assert list(installs.iterdir()) == [second]

        broken = edited_quire(rig.root / "broken")
        (rig.root / "broken/quire/worker/probe.py").write_text("raise SystemExit('Broken build')")
        failed = rig.quire("fleet", "install", "hpc", env=broken, expect=1)
        assert "Broken build" in failed.stderr
        assert list(installs.iterdir()) == [second]
        assert (workdir / "quire/bin/quire").samefile(second / "bin/quire")


@pytest.mark.system
@pytest.mark.xdist_group("slurm")
def test_what_a_node_lacks_is_named(rig, lab):
    (private := lab.folder / "private").mkdir()
    (tools := lab.folder / "tools").mkdir()
    for name in ("sh", "mkdir", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    with apart(rig, lab) as workdir, mounted(lab, private, ["b"], "2m"):
        nodes = [
            ssh_node("/proc/none", id="unwritable"),
            ssh_node("$NO_SUCH_VARIABLE/w", id="unset"),
            slurm_node(private / "w", args=["-w", "a"]),
            slurm_node(workdir, setup=[f"PATH={tools}"]) | {"id": "gitless"},
            {"id": "plain", "host": "node-b"},
            {"id": "inside", "transport": "local", "workdir": str(rig.project / "w")},
            ssh_node(private / "full", id="full"),
        ]
        work_from_laptop(rig, lab, nodes, checked=False)
        unwritable, unset, unshared, gitless, plain, inside, _ = (f["text"] for f in findings(rig))
        assert "workdir cannot be made" in unwritable
        assert "NO_SUCH_VARIABLE: is not set" in unset
        assert "compute nodes do not share its workdir" in unshared
        assert "git is missing" in gitless
        assert "Give the node a `workdir`" in plain
        assert "inside the project" in inside
        assert "`workdir`" in rig.quire("fleet", "install", "plain", expect=1).stderr
        assert "do not see" in rig.quire("fleet", "install", "hpc", expect=1).stderr
        assert "quota on full has no room" in rig.quire("fleet", "install", "full", expect=1).stderr
        assert lab.run("ls", str(private / "full/quire/installs"), host="b") == ""


@pytest.mark.system
def test_a_node_with_no_workdir_uses_its_install_and_repairs_a_purge(rig):
    scripts = {"X": [calls("bash", command="echo $PPID > made"), report("made")]}
    serve_dispatcher(rig, (), scripts, fleet={"nodes": [{"id": "n", "transport": "local"}]})
    rig.quire("fleet", "install", "n")
    (install,) = rig.home.glob("data/node-install/installs/*")
    (used,) = (install / "used").iterdir()
    used.unlink()
    rig.quire("run", "--agent", "coder", "--node", "n", "X")
    assert used.exists()
    assert rig.text("made")
    next(install.glob("lib/*/*/quire/cli/fleet.py")).unlink()
    assert "is now at" in rig.quire("fleet", "install", "n").stdout
    assert not install.exists()
