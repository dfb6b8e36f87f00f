"""`quire reset`, `quire uninstall` and `quire upgrade`."""

import json
import os
import pty
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import pytest
from support.folders import FIXTURES
from support.rig import PNG, need
from support.server import calls, says

import quire
from quire.models.embedded.catalog import DEFAULT_MODEL
from quire.settings.credentials import update_keys
from quire.settings.paths import Paths
from quire.testing import ScriptedModel
from quire.tui.composer import InputHistory
from quire.workspace.sandbox.host_resources import build_caches

pytestmark = pytest.mark.system


def files(folder):
    return {str(p.relative_to(folder)) for p in folder.rglob("*") if not p.is_dir()}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def fill(rig):
    """Have Quire store something of every kind."""
    paths = Paths.from_environment()
    rig.put({"p.png": PNG, ".quire/settings.yaml": "{}"})
    script = calls("write", path="a.txt", content="a"), says("Done.")
    rig.serve(*script, target={"capabilities": {"vision": True}}, autonomy="full-auto")
    rig.quire("run", "@p.png", "Go.")
    rig.quire("trust")
    update_keys(paths, lambda keys: keys.update(lab="secret"))
    InputHistory(paths.history_of(rig.project)).add("Go.")
    write(paths.models / f"{DEFAULT_MODEL}.gguf", "x" * 2048)
    for folder in build_caches(paths.build_cache_of(rig.project))[1].values():
        write(Path(folder, "locked/object"), "")
        Path(folder, "locked").chmod(0o555)


@pytest.mark.parametrize(
    ("flags", "gone"),
    [
        ([], ("state/",)),
        (["--data"], ()),
        (["--cache"], ("cache/",)),
        (["--config"], ("config/settings", "config/projects", "config/signers", "config/.cache")),
        (["--auth", "--state"], ("config/credentials", "config/keys", "state/")),
        (["--all"], ("",)),
    ],
)
def test_reset_removes_the_parts_named_and_no_more(rig, flags, gone):
    fill(rig)
    before = files(rig.home)
    told = rig.quire("reset", *flags, "--force").stdout
    assert files(rig.home) == {name for name in before if not name.startswith(gone)}
    assert ("The keys stay" in told) == (flags == ["--config"])


@pytest.mark.parametrize("command", [["reset", "--all"], ["uninstall"]])
def test_nothing_goes_in_a_dry_run_or_unasked(rig, command):
    fill(rig)
    before = files(rig.home)
    listing = rig.quire(*command, "--dry-run", "--force").stdout
    assert ["cache", "2KB", "embedded", "models", str(rig.home / "cache/models")] in [
        line.split() for line in listing.splitlines()
    ]
    assert "Add --yes" in rig.quire(*command, expect=2).stderr
    assert files(rig.home) == before


@pytest.mark.parametrize(("answer", "status"), [("y", 0), ("n", 1), ("", 1)])
def test_a_terminal_is_asked(rig, answer, status):
    write(rig.settings_file, "not: [even yaml")
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keys, open(theirs, "wb") as terminal:
        keys.write(f"{answer}\n".encode())
        rig.quire("reset", "--config", stdin=terminal, stdout=terminal, expect=status)
    assert rig.settings_file.exists() == bool(status)


def test_folders_shared_with_the_user_keep_what_is_theirs(rig):
    home = Path.home()
    theirs = {
        *("thesis.tex", "sessions/2024/monday/notes.txt", "history/rome.jsonl", "blobs/a.png"),
        *("audit/2024-01-01.jsonl", "snapshots/t0/u.h5", "build/Makefile", "models/llama.gguf"),
        "projects/solver/main.c",
    }
    for name in theirs:
        write(home / name)
    os.environ.update({f"QUIRE_{root}_DIR": str(home) for root in ("STATE", "CACHE", "DATA")})
    fill(rig)
    os.environ["QUIRE_CONFIG_DIR"] = str(home)
    assert "Left alone" in rig.quire("uninstall", "--force").stdout
    assert files(home) == theirs


def test_links_are_not_followed(rig):
    fill(rig)
    away = rig.root / "away"
    write(away / "settings.yaml")
    (rig.home / "state/snapshots").rename(away / "snapshots")
    (rig.home / "state/snapshots").symlink_to(away / "snapshots")
    (rig.ledger.parent / "link").symlink_to(away)
    (rig.ledger.parent.parent / "abcdefgh").symlink_to(away)
    rig.settings_file.unlink()
    rig.settings_file.symlink_to(away / "settings.yaml")
    before = files(away), away.stat().st_mode
    assert "settings (only the link)" in rig.quire("reset", "--all", "--force").stdout
    assert (files(away), away.stat().st_mode) == before
    assert os.listdir(rig.home / "state") == ["snapshots"]


async def test_an_open_session_stops_it_and_a_dead_one_does_not(rig):
    async with rig.open(ScriptedModel()):
        for command in ("reset", "uninstall"):
            assert "is open" in rig.quire(command, "--force", expect=2).stderr
    link = rig.ledger.with_name("writer")
    link.symlink_to("another-node:1")
    assert f"delete {link}" in rig.quire("reset", "--force", expect=2).stderr
    link.unlink()
    link.symlink_to(f"{os.uname().nodename}:{os.getpid()}")
    rig.quire("reset", "--force")
    assert not files(rig.home)


@pytest.mark.parametrize("yes", ["-y", "--yes"])
def test_uninstall_takes_what_quire_reads_and_leaves_its_neighbours(rig, yes):
    own = {
        *("mcp.json", "hooks.yaml", "AGENTS.md", "profile.yaml", "skill-marketplace.json"),
        *("skills/a/SKILL.md", "skills/a/run.sh", "skills/hpc/b/SKILL.md", "prompts/git/fix.md"),
        *("extensions/state.json", "extensions/e/quire-extension.yaml", "extensions/e/hooks.yaml"),
    }
    theirs = {"skills/cv/cv.tex", "prompts/notes/a.txt", "extensions/vim/init.vim"}
    for name in own | theirs:
        write(rig.home / "config" / name)
    write(Paths.from_environment().lessons)
    rig.quire("uninstall", yes)
    assert (files(rig.home / "config"), os.listdir(rig.home)) == (theirs, ["config"])
    assert os.listdir(rig.home / "config/prompts") == ["notes"]


@pytest.mark.parametrize("command", ["reset", "uninstall"])
async def test_saved_files_on_another_file_system_go_with_the_store(rig, command):
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == rig.root.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        os.environ["QUIRE_STATE_DIR"] = state
        rig.put({"mesh.dat": bytes(2 * 1024**2), "mine": "m"})
        await rig.bash("rm mesh.dat")
        assert files(rig.project / ".quire/saved")
        assert "Removed 2." in rig.quire(command, "--yes").stdout
    assert files(rig.project) == {"mine"}


def test_uninstall_leaves_no_folder_of_its_own(rig):
    fill(rig)
    assert "The program stays" in rig.quire("uninstall", "--force").stdout
    assert list(rig.home.iterdir()) == []
    assert (rig.project / ".quire/settings.yaml").exists()


@pytest.mark.parametrize(
    "command", ["reset", "uninstall", "upgrade", "completion", "usage", "usage report"]
)
def test_help_has_an_example_and_no_side_effects(rig, command):
    rig.configure()
    assert "Example" in rig.quire(*command.split(), "--help").stdout
    assert files(rig.home) == {"config/settings.yaml"}


PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "quire"
dynamic = ["version"]
scripts = {quire = "quire.cli.main:main"}
optional-dependencies = {here = [], absent = ["click[none]", "not-installed"]}
[tool.hatch]
version.path = "src/quire/core/version.py"
build.dev-mode-dirs = ["src"]
build.targets.wheel.force-include = {"libraries.pth" = "libraries.pth"}
"""


class InstallableCopy:
    """Quire's code in a git repository, to install offline. It borrows the tests' libraries."""

    def __init__(self, rig):
        self.rig, self.url = rig, f"git+{rig.project.as_uri()}"
        self.venv, self.bin = rig.root / "venv", rig.root / "venv/bin"
        libraries = rig.root / "libraries"
        libraries.mkdir()
        for path in Path(click.__file__).parents[1].iterdir():
            if "quire" not in path.name:
                (libraries / path.name).symlink_to(path)
        ignore = shutil.ignore_patterns("__pycache__", "docs")
        shutil.copytree(Path(quire.__file__).parent, rig.project / "src/quire", ignore=ignore)
        backend = f"import sys\nsys.path.append({str(libraries)!r})\nfrom hatchling.build import *"
        backend += "\ndel get_requires_for_build_editable"
        rig.commit(
            {"pyproject.toml": PYPROJECT, "backend.py": backend, "libraries.pth": str(libraries)}
        )
        rig.git("add", "src")
        self.release("1.0")
        os.environ.update(PIP_NO_INDEX="1", PIP_NO_COMPILE="0", UV_OFFLINE="1")
        os.environ.update(UV_TOOL_BIN_DIR=str(self.bin), PIPX_BIN_DIR=str(self.bin))

    def release(self, version, tag=True):
        self.rig.commit({"src/quire/core/version.py": f'VERSION = "{version}"\n'})
        if tag:
            self.rig.git("tag", "-a", f"v{version}", "-m", version)

    def install(self, installer, *what):
        if installer != "pip":
            need("uv", installer.split()[0])
        if installer in ("pip", "uv pip"):
            self.run(sys.executable, "-m", "venv", "--without-pip", self.venv)
        python = ("--python", self.bin / "python")
        command = {
            "pip": (sys.executable, "-m", "pip", *python, "install"),
            "uv pip": ("uv", "pip", "install", *python),
            "uv tool": ("uv", "tool", "install", "--python", sys.executable),
            "pipx": ("pipx", "install", "--backend", "uv", "--python", sys.executable),
        }[installer]
        self.run(*command, *what)

    def run(self, *command, expect=0):
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(command, cwd=self.rig.root, **pipes)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == expect, done.stderr
        return done.stdout + done.stderr

    def quire(self, *args, expect=0):
        return self.run(self.bin / "quire", *args, expect=expect)

    def record(self, name):
        (folder,) = self.venv.glob("lib/*/site-packages/quire-*.dist-info")
        return folder / name


@pytest.fixture
def copy(rig):
    return InstallableCopy(rig)


@pytest.mark.parametrize("installer", ["pip", "uv pip", "uv tool", "pipx"])
def test_each_installer_upgrades_and_removes_what_it_installed(rig, copy, installer):
    if installer == "pip":  # the pip that comes with Python 3.11 wants a host in a named URL
        copy.url = copy.url.replace("file://", "file://localhost")
    copy.install(installer, f"quire[here] @ {copy.url}@v1.0")
    copy.release("1.1")
    told = copy.quire("upgrade")
    assert f"{installer} install" in told
    assert f"quire[here] @ {copy.url}@v1.1" in told
    assert "was 1.0 (commit" in told
    assert "is now 1.1 (commit" in told
    assert copy.quire("version") == "quire 1.1\n"

    rig.commit({"src/quire/core/version.py": 'VERSION = "1.1"\nprint("unreleased")\n'})
    copy.quire("upgrade", "--channel=dev")
    assert "unreleased" in copy.quire("version")

    assert f"{installer} uninstall" in copy.quire("uninstall", "--remove-binary", "--dry-run")
    copy.quire("uninstall", "--remove-binary", expect=2)
    assert "Removed the program" in copy.quire("uninstall", "--remove-binary", "--force")
    assert not os.path.lexists(copy.bin / "quire")


def test_uv_keeps_the_packages_installed_with_the_tool(rig, copy):
    project = PYPROJECT.partition("[project]")[0] + '[project]\nname = "friend"\nversion = "1"'
    rig.put({"friend/pyproject.toml": project, "friend/friend/__init__.py": ""})
    shutil.copy(rig.project / "backend.py", rig.project / "friend")
    os.environ["UV_FIND_LINKS"] = str(rig.root / "wheels")
    copy.run(sys.executable, "-m", "pip", "wheel", "-w", "wheels", rig.project / "friend")
    copy.install("uv tool", copy.url, "--with", "friend>=1")
    copy.release("1.1")
    assert "--with 'friend>=1'" in copy.quire("upgrade")
    copy.run((copy.bin / "quire").resolve().with_name("python"), "-c", "import friend")


def test_channels_choose_by_version_and_never_go_back(rig, copy):
    copy.install("pip", copy.url)
    for channel in ("latest", "beta", "dev"):
        assert "nothing newer" in copy.quire("upgrade", f"--channel={channel}")
    for version in ("1.10", "1.9", "2.0rc1"):
        copy.release(version)
    rig.git("tag", "paper-2031")
    assert "@v1.10'" in copy.quire("upgrade", "--dry-run", "--skip-migrations")
    assert "@v2.0rc1'" in copy.quire("upgrade", "--dry-run", "--channel=beta")
    rig.git("tag", "-d", "v1.0", "v1.9", "v1.10")
    assert "--channel=beta" in copy.quire("upgrade", expect=1)
    rig.git("tag", "v0.9")
    assert "nothing newer" in copy.quire("upgrade")

    rig.commit({"backend.py": "raise SystemExit(1)"})
    assert "failed" in copy.quire("upgrade", "--channel=dev", expect=1)
    shutil.rmtree(rig.project / ".git")
    assert "git ls-remote" in copy.quire("upgrade", expect=1)
    assert copy.quire("version") == "quire 1.0\n"


async def test_a_folder_is_installed_again_once_no_session_is_open(rig, copy):
    copy.install("pip", rig.project)
    copy.release("1.1", tag=False)
    assert "has no channels" in copy.quire("upgrade", "--channel=beta", expect=2)
    async with rig.open(ScriptedModel()):
        assert "is open" in copy.quire("upgrade", expect=2)
    told = copy.quire("upgrade")
    assert "was 1.0, and is now 1.1." in told
    assert "No migrations exist yet" in told


def test_what_it_cannot_do_it_explains(rig, copy):
    copy.install("pip", rig.project)
    origin = copy.record("direct_url.json")
    origin.write_text(json.dumps({"url": "file:///wheels/quire.whl", "archive_info": {}}))
    assert "Get a newer wheel" in copy.quire("upgrade", expect=1)
    origin.unlink()
    assert "not on PyPI" in copy.quire("upgrade", expect=1)
    copy.record("INSTALLER").write_text("conda\n")
    assert "by conda" in copy.quire("upgrade", expect=1)
    told = copy.quire("uninstall", "--remove-binary", "--force", expect=1)
    assert f"`conda remove --prefix {copy.venv} quire`" in told


def test_an_editable_checkout_is_left_to_its_owner(rig, copy):
    copy.install("pip", "--editable", rig.project)
    assert f"git -C {rig.project} pull" in copy.quire("upgrade", "--dry-run")
    assert "pip uninstall" in copy.quire("uninstall", "--remove-binary", "--force", expect=1)
    assert copy.quire("version") == "quire 1.0\n"


def test_reset_keeps_the_record_of_a_job_that_is_still_on_a_cluster(rig):
    shutil.copytree(FIXTURES / "batch-jobs-v1", folder := rig.home / "state/batch-jobs")
    (record,) = folder.glob("*/job.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"end": None}))
    assert record.parent.name in rig.quire("reset", "--state", "--force", expect=2).stderr
    assert record.exists()
