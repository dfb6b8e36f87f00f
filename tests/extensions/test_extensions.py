"""Extensions, share archives, and tools from Python packages."""

import base64
import hashlib
import json
import os
import shutil

import pytest
from support.folders import FIXTURES
from support.server import calls, says

from quire.extensions.interop import _read_consents
from quire.extensions.skill_installer import has_drifted, read_install_record
from quire.settings.paths import Paths

pytestmark = pytest.mark.system

SAMPLES = FIXTURES / "ecosystem-v1"
EXTENSION = {
    "lab/quire-extension.yaml": "id: lab\nversion: 1.2\ndescription: Lab tools\n",
    "lab/prompts/audit.md": "AUDIT",
    "lab/skills/mesh/SKILL.md": "---\ndescription: MESHES\n---\nBODY",
    "lab/hooks.yaml": "- {id: h, on: turn_start, kind: prompt, message: HOOKED}",
}


def sent(rig, server, task="Go."):
    rig.quire("run", task)
    return json.dumps(server.last.messages)


def archive(rig, *files):
    def packed(kind, name, text="x"):
        data = text.encode()
        own = {"type": kind, "scope": "user", "relativePath": name, "size": len(data)}
        return own | {
            "sha256": hashlib.sha256(data).hexdigest(),
            "data": base64.b64encode(data).decode(),
        }

    whole = {"kind": "clio-share-archive", "formatVersion": 1, "manifest": {}}
    rig.put({"a.json": json.dumps(whole | {"files": [packed(*file) for file in files]})})


def test_an_extension_brings_skills_prompts_and_hooks_until_it_is_off(rig):
    rig.put({f"src/{name}": text for name, text in EXTENSION.items()})
    server = rig.serve(*[says("Ok.")] * 4)
    assert "Lab tools" in rig.quire("extensions", "discover", ".").stdout
    rig.quire("extensions", "install", "src/lab")
    assert "--force" in rig.quire("extensions", "install", "src/lab", expect=2).stderr
    assert all(map(sent(rig, server, "/audit").__contains__, ("AUDIT", "MESHES", "HOOKED")))
    rig.quire("extensions", "disable", "lab")
    assert "disabled" in rig.quire("extensions", "list").stdout
    assert not any(map(sent(rig, server).__contains__, ("MESHES", "HOOKED")))
    rig.quire("extensions", "enable", "LAB")
    assert "HOOKED" in sent(rig, server)
    rig.quire("extensions", "remove", "lab")
    assert json.loads(rig.quire("extensions", "list", "--json").stdout) == {"extensions": []}


def test_a_projects_extension_needs_trust_and_a_bad_one_is_skipped(rig):
    rig.put(EXTENSION | {"../home/config/extensions/bad/clio-coder-extension.yaml": "id: No!"})
    server = rig.serve(says("Ok."), says("Ok."))
    rig.quire("extensions", "install", "lab", "--project")
    assert "untrusted" in rig.quire("extensions", "list").stdout
    assert "HOOKED" not in sent(rig, server)
    rig.quire("trust")
    assert rig.quire("run", "Go.").stderr.count("Skipped an extension") == 1
    assert "HOOKED" in json.dumps(server.last.messages)


def test_a_package_adds_tools_and_a_broken_one_is_skipped(rig):
    code = "import quire\n@quire.tool(effects=lambda _: [])\ndef half(n: int): return n / 2"
    points = "[quire.tools]\ngood = labtools:half\nbad = labtools:nothing\nodd = labtools:quire\n"
    info = "../site/labtools-1.dist-info"
    rig.put({"../site/labtools.py": code, f"{info}/entry_points.txt": points})
    rig.put({f"{info}/METADATA": "Name: labtools\nVersion: 1\n"})
    server = rig.serve(calls("half", n=5), says("Ok."))
    done = rig.quire("run", "Go.", env=os.environ | {"PYTHONPATH": str(rig.root / "site")})
    assert (server.last.results, done.stderr.count("Skipped the tools")) == (["2.5"], 2)


def test_an_archive_carries_no_credential(rig):
    rig.serve(target={"auth": {"headers": {"X-Key": "HEADERSECRET"}}}, autonomy="suggest")
    rig.quire("auth", "login", "lab", piped="storedsecretvalue\n")
    files = {
        "skills/a/SKILL.md": "Read token=os.environ['T'].",
        "skills/a/.env": "A=1",
        "skills/a/.netrc": "machine x login u password p",
        "skills/a/.ssh/config": "Host x",
        "skills/a/notes.md": "Use storedsecretvalue",
        "skills/a/run.sh": "curl -H 'Authorization: Bearer abcdef0123456789'",
        "prompts/p.md": "ghp_" + "a" * 30,
        "prompts/q.md": "https://me:hunter2@example.org",
        "mcp.json": "{}",
    }
    rig.put({f"../home/config/{name}": text for name, text in files.items()})
    (rig.home / "config/skills/a/link").symlink_to(rig.home / "config/credentials.yaml")
    assert rig.quire("share", "export", "--both", "--out", "a.json").stderr.count("Left out") == 7
    held = {
        f["relativePath"]: base64.b64decode(f["data"])
        for f in json.loads(rig.text("a.json"))["files"]
    }
    assert list(held) == ["a/SKILL.md", "settings.yaml"]
    assert json.loads(held["settings.yaml"]).keys() == {"autonomy", "retry"}


def test_an_archive_comes_back_whole_and_a_conflict_stops_it(rig):
    files = {
        "AGENTS.md": "OURS",
        ".quire/prompts/p.md": "P",
        ".quire/settings.yaml": "retry: {maxRetries: 1}",
    }
    rig.put(files | {f".quire/extensions/{name}": text for name, text in EXTENSION.items()})
    rig.quire("share", "export", "--out", "../a.json")
    assert len(rig.quire("share", "inspect", "../a.json").stdout.splitlines()) == 7
    shutil.rmtree(rig.project / ".quire")
    rig.put({"AGENTS.md": "THEIRS", ".quire/settings.yaml": "# Mine\nrigor: high\n"})
    assert "conflict" in rig.quire("share", "import", "../a.json", "--dry-run").stdout
    assert "AGENTS.md" in rig.quire("share", "import", "../a.json", expect=1).stderr
    assert not (rig.project / ".quire/prompts").exists()
    rig.quire("share", "import", "../a.json", "--force")
    assert (rig.text("AGENTS.md"), rig.text(".quire/prompts/p.md")) == ("OURS", "P")
    assert rig.text(".quire/settings.yaml") == "# Mine\nrigor: high\nretry:\n  maxRetries: 1\n"
    again = json.loads(rig.quire("share", "import", "../a.json", "--json").stdout)
    assert {file["state"] for file in again["files"]} == {"same"}


@pytest.mark.parametrize(
    "file",
    [
        ("prompt", "../hooks.yaml"),
        ("skill", "/tmp/x"),
        ("skill", "linked/x"),
        ("project-context", "Makefile"),
        ("extension", "a/.git/hooks/x"),
        ("prompt", "good.md/inner"),
        ("settings", "settings.yaml", "autonomy: reckless"),
    ],
)
def test_an_archive_that_would_stray_writes_nothing(rig, file):
    archive(rig, ("prompt", "good.md"), file)
    (rig.project / ".quire/skills").mkdir(parents=True)
    (rig.project / ".quire/skills/linked").symlink_to(rig.home)
    rig.quire("share", "import", "a.json", "--force", expect=2)
    assert [path.name for path in rig.project.glob(".quire/*")] == ["skills"]


def test_an_archive_brings_only_preferences_and_only_where_it_is_told(rig):
    archive(rig, ("settings", "x", "theme: dark\nsandbox: {network: true}"), ("prompt", "p.md"))
    rig.quire("share", "import", "a.json")
    assert ("sandbox" in rig.text(".quire/settings.yaml"), list(rig.home.glob("config/*"))) == (
        False,
        [],
    )
    rig.put({"a.json": rig.text("a.json").replace('"eA=="', '"eQ=="')})
    assert "does not fit its hash" in rig.quire("share", "inspect", "a.json", expect=2).stderr


def test_an_archive_changes_autonomy_only_in_the_open(rig):
    archive(rig, ("settings", "x", "autonomy: full-auto"))
    assert (
        "autonomy: full-auto" in rig.quire("share", "import", "a.json", "--user", expect=1).stdout
    )
    assert not rig.settings_file.exists()


def test_version_1_of_each_format_opens(rig):
    shutil.copytree(SAMPLES, rig.home, dirs_exist_ok=True)
    folder = rig.home / "config/skills/mesh"
    assert (read_install_record(folder).source, has_drifted(folder)) == ("/src/mesh", False)
    assert [c.decision for c in _read_consents(Paths.from_environment()).values()] == ["declined"]
    assert "disabled" in rig.quire("extensions", "list").stdout
    rig.quire("share", "import", rig.home / "archive.json")
    assert rig.text(".quire/prompts/audit.md") == "Audit $1.\n"
