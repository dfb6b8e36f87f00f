"""Moving in from Clio Coder, and continuing other agents' sessions."""

import json

import pytest
from support.agent_logs import LOGS, write
from support.server import says

pytestmark = pytest.mark.system

CONFIG, STATE = "../user/.config/clio-coder", "../user/.local/state/clio-coder"


def clio_log(cwd, version=3):
    def entry(name, parent, kind="message", **more):
        return {"kind": kind, "turnId": name, "parentTurnId": parent, **more}

    made = {"type": "toolCall", "id": "c1", "name": "read", "arguments": {"path": "a.c"}}
    records = [
        {"type": "session", "version": version, "cwd": str(cwd)},
        entry(
            "u", None, role="user", payload={"text": "REMINDERS Fix it", "operatorText": "Fix it"}
        ),
        entry("x", "u", "custom", customType="note"),
        entry("dead", "u", role="assistant", payload={"text": "ABANDONED"}),
        entry("a", "u", role="assistant", payload={"content": [made]}),
        entry("r", "a", role="tool_result", payload={"toolCallId": "c1", "result": "SOURCE"}),
        entry("b", "r", role="assistant", payload={"content": [made | {"id": "cut"}]}),
        entry("s", "u", "compactionSummary", summary="SUMMARY"),
    ]
    return "".join(json.dumps(record) + "\n" for record in records)


def every_file(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("version", [3, 4])
def test_a_clio_session_is_continued_here(rig, version):
    rig.put({"old/current.jsonl": clio_log("/elsewhere", version)})
    server = rig.serve(says("Ok."))
    name = json.loads(rig.quire("session", "import", "old", "--json").stdout)["id"]
    rig.quire("run", "--session", name, "Go on.")
    assert server.last.messages[1]["content"] == "Fix it"
    assert [text[:9] for text in server.last.results] == ["SOURCE", "This call"]
    assert "ABANDONED" not in json.dumps(server.last.messages)
    assert "/elsewhere" in server.last.messages[-1]["content"]
    assert "Fix it" in rig.quire("session", "list").stdout


def test_the_branch_that_the_user_went_back_to_is_the_one_imported(rig):
    rig.put({"s/current.jsonl": clio_log("/"), "s/meta.json": '{\n"pinnedLeafTurnId": "dead"\n}'})
    shown = rig.quire("session", "show", rig.quire("session", "import", "s").stdout.strip()).stdout
    assert ("ABANDONED" in shown, "SOURCE" in shown) == (True, False)


@pytest.mark.parametrize("agent", LOGS)
def test_any_log_that_replay_reads_is_continued(rig, agent):
    write(rig.project / "log.jsonl", LOGS[agent])
    server = rig.serve(says("Ok."))
    name = rig.quire("session", "import", "log.jsonl").stdout.strip()
    assert rig.quire("run", "--session", name, "Go on.").stdout == "Ok.\n"
    assert server.last.results


def test_what_is_no_log_makes_no_session(rig):
    rig.put({"notes.txt": "Hello"})
    assert "holds no session" in rig.quire("session", "import", "notes.txt", expect=2).stderr
    assert not (rig.home / "state").exists()


def test_import_previews_copies_once_and_names_the_rest(rig):
    assert "CLIO_CODER_HOME" in rig.quire("import", "clio", expect=2).stderr
    recipe = "---\ndescription: OLD\n---\nBe."
    rig.put(
        {
            f"{CONFIG}/settings.yaml": "# Mine\nautonomy: suggest\nruntimePlugins: [x]\n",
            f"{CONFIG}/credentials.yaml": "SECRET",
            f"{CONFIG}/agents/old.md": recipe,
            f"{CONFIG}/skills/a/SKILL.md": recipe,
            f"{STATE}/sessions/p/s1/current.jsonl": clio_log(rig.project),
            f"{STATE}/sessions/p/s2/current.jsonl": clio_log("/gone"),
            f"{STATE}/receipts/r.json": "{}",
            ".clio-coder/settings.yaml": "nonsense: 1",
            ".clio-coder/safety.yaml": "version: 1",
            ".clio-coder/hooks.yaml": "[]",
            ".clio-coder/fleets/f.md": "THEIRS",
            ".clio-coder/fleets/g.md": "THEIRS",
            ".quire/fleets/f.md": "OURS",
        }
    )
    originals = every_file(rig.root / "user") | every_file(rig.project / ".clio-coder")
    preview = rig.quire("import", "clio").stdout
    for part in (
        "no effect: runtimePlugins",
        "auth login",
        "/gone is gone",
        "`nonsense`",
        "by hand",
    ):
        assert part in preview
    assert not every_file(rig.home)
    assert "Copied 7 items" in rig.quire("import", "clio", "--yes").stdout
    assert rig.settings_file.read_text().startswith("# Mine")
    assert [rig.text(f".quire/fleets/{name}.md") for name in "fg"] == ["OURS", "THEIRS"]
    assert (
        "OLD" in rig.quire("agents").stdout,
        "Fix it" in rig.quire("session", "list").stdout,
    ) == (True, True)
    assert b"SECRET" not in every_file(rig.home).values()
    again = json.loads(rig.quire("import", "clio", "--yes", "--json").stdout)
    assert (again["copied"], {item["fate"] for item in again["items"]}) == (
        False,
        {"present", "kept", "left"},
    )
    assert originals == every_file(rig.root / "user") | every_file(rig.project / ".clio-coder")
