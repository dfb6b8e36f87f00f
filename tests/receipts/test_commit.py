"""`quire commit`, and verifying its commits elsewhere."""

import asyncio
import json
import os
import re
import shutil

import pytest
from support.rig import need, wait_for
from support.server import calls, says
from support.tmux import Tmux
from support.undo import ON_LINUX

from quire.testing import call

pytestmark = pytest.mark.system

QUIRE = "Quire <noreply@quire.invalid>"
MAKEFILE = "test:\n\tgrep -q good a.txt\n"
MEND = call("bash", command="echo good > a.txt")
TEST = call("bash", command="make test")
FETCHED = "+refs/notes/quire:refs/notes/quire-origin"
ALL = ["Assisted-by", "Tested-by", "Co-authored-by"]
AUTHORED = ["Assisted-by", "Co-authored-by"]


@pytest.fixture
def repo(rig):
    need("make")
    rig.commit({"Makefile": MAKEFILE, "a.txt": "bad\n", "b.txt": "b\n", ".gitignore": "*.o\n"})
    rig.configure(autoCheck=False)  # each test says which checks ran
    return rig


def roles(rig, *options, message="Mend"):
    """Commit, see that it verifies, and return Quire's roles."""
    made = json.loads(rig.quire("commit", "--json", "-m", message, *(options or ["-a"])).stdout)
    rig.quire("receipt", "verify", "--commit", made["commit"])
    assert made["commit"] == rig.git("rev-parse", "HEAD").strip()
    return [each.partition(":")[0] for each in made["trailers"] if each.endswith(QUIRE)]


def hook(rig, name, body):
    rig.put({f".git/hooks/{name}": f"#!/bin/sh\n{body}\n"})
    (rig.project / ".git/hooks" / name).chmod(0o755)


async def test_a_commit_verifies_in_another_clone_until_it_is_altered(repo):
    await repo.play(MEND, TEST)
    assert roles(repo) == ALL
    assert repo.git("log", "-1", "--format=%an|%cn") == "Test|Test\n"
    key, origin = repo.quire("receipt", "key").stdout.strip(), repo.project
    repo.git("clone", origin, repo.root / "clone")
    repo.project, os.environ["QUIRE_HOME"] = repo.root / "clone", str(repo.root / "reviewer")

    def verify(expect=1):
        return repo.quire("receipt", "verify", "--commit", "HEAD", expect=expect).stdout

    repo.git("config", "trailer.co.key", "CO-AUTHORED-BY")
    assert f"git fetch origin {FETCHED}" in verify()
    repo.git("fetch", "origin", FETCHED)
    assert "is not trusted" in verify()
    repo.quire("receipt", "trust", key)
    assert verify(0).endswith("Verified.\n")
    assert "passed (exit 0): make test" in repo.quire("receipt", "show", "--commit", "HEAD").stdout

    sound, message = repo.git("log", "-1", "--format=%H%n%B").split("\n", 1)
    repo.put({"a.txt": "good, and more\n"})
    repo.git("commit", "-a", "--amend", "--no-edit")
    assert "The tree has been changed" in verify()
    repo.git("replace", "HEAD", sound)
    assert "The tree has been changed" in verify()
    for old, new, told in [
        ("Tested-by", "Reviewed-by", f"`Reviewed-by: {QUIRE}` was added"),
        (f"Co-authored-by: {QUIRE}\n", "", "was removed"),
        ("Tested-by", "Acked-by: T <t@t>\nTested-by", "`Acked-by: T <t@t>` was added"),
        (message.strip()[-8:], "0" * 8, "the trailer was changed"),
        ("Mend", f"Mend\n\n Reviewed-by: {QUIRE}", f"`Reviewed-by: {QUIRE}` was added"),
        ("Quire-Evidence", "Evidence", "does not have one sound"),
    ]:
        repo.git("reset", "--hard", sound)
        repo.git("commit", "--amend", "-m", message.replace(old, new))
        assert told in verify()


@pytest.mark.parametrize(
    ("steps", "afterwards", "expected"),
    [
        ([MEND], {}, AUTHORED),
        ([MEND, TEST], {"b.txt": "changed by the user\n"}, AUTHORED),
        ([MEND, TEST], {"new.txt": "added by the user\n"}, AUTHORED),
        ([MEND, TEST], {"built.o": "ignored\n"}, ALL),
        ([MEND, TEST], {"a.txt": "all the user's\n"}, []),
        ([MEND, TEST, call("bash", command="echo c > b.txt")], {}, AUTHORED),
        ([MEND, TEST, call("bash", command="make test SHELL=false")], {}, AUTHORED),
        (
            [
                MEND,
                call("bash", command="echo c > b.txt; make test"),
                call("bash", command="echo b > b.txt"),
            ],
            {},
            AUTHORED,
        ),
        ([TEST, MEND, TEST], {}, ALL),
        ([call("write", path="x.o", content="x"), MEND, TEST], {}, ALL),
    ],
    ids=range(10),
)
async def test_the_roles_follow_from_the_evidence(repo, steps, afterwards, expected):
    await repo.play(*steps)
    repo.put(afterwards)
    assert roles(repo) == expected


async def test_a_pass_does_not_hide_a_failure_on_the_same_tree(repo):
    repo.commit({"bad/Makefile": "test:\n\techo spoilt > ../b.txt; false\n"})
    await repo.play(MEND, call("bash", command="make test", cwd="bad"))
    repo.git("checkout", "b.txt")
    await repo.play(TEST)
    assert "`make test in bad` failed" in repo.quire("commit", "-am", "Mend").stdout


async def test_a_build_alone_is_not_a_test(repo):
    repo.commit({"Makefile": f"all:\n\ttrue\n{MAKEFILE}"})
    await repo.play(MEND, call("verify", check="build"))
    assert "No Tested-by: only a build" in repo.quire("commit", "-am", "Mend").stdout


async def test_what_git_brought_in_or_undo_took_back_is_not_authored(repo):
    line = "a line that is long enough to count\n"
    repo.put({"b.txt": line})
    repo.git("stash")
    await repo.bash("git stash pop")
    assert (repo.receipts[0]["tree"]["changed"], roles(repo)) == (["b.txt"], [])
    await repo.use("write", path="c.txt", content=line)
    repo.quire("undo")
    repo.put({"c.txt": f"{line}and more\n"})
    assert roles(repo) == []


@ON_LINUX
async def test_what_the_user_edits_during_a_command_is_not_credited(repo):
    go = repo.project / "go.o"
    command = f"echo good > a.txt; echo 1 > begun.o; until [ -e {go} ]; do sleep .02; done"
    turn = asyncio.create_task(repo.bash(command))
    await asyncio.to_thread(repo.written, "begun.o")
    repo.put({"b.txt": "a line that the user wrote meanwhile\n"})
    go.touch()
    await turn
    assert repo.receipts[0]["tree"]["changed"] == ["a.txt"]
    repo.git("add", "b.txt")
    assert "Assisted-by" not in repo.quire("commit", "-m", "Mine", "--json").stdout
    assert repo.git("show", "--name-only", "--format=") == "b.txt\n"
    assert roles(repo) == AUTHORED


@pytest.mark.parametrize(
    ("kept", "added", "expected"),
    [(10, "", AUTHORED), (8, "a line of the user's\n", AUTHORED), (2, "mine\n" * 9, [])],
)
async def test_a_file_keeps_its_credit_when_it_is_renamed(repo, kept, added, expected):
    lines = [f"value_{n} = compute({n})\n" for n in range(10)]
    await repo.use("write", path="draft.py", content="".join(lines))
    (repo.project / "draft.py").unlink()
    repo.put({"lib/solver.py": "".join(lines[:kept]) + added})
    assert roles(repo) == expected


async def test_the_evidence_follows_a_project_that_is_moved(repo):
    await repo.play(MEND, TEST)
    repo.project = repo.project.rename(repo.root / "moved")
    assert roles(repo) == ALL


async def test_an_undone_run_did_not_write_what_a_later_one_wrote_again(repo):
    await repo.use("write", path="c.txt", content="the same\n")
    repo.quire("undo")
    await repo.use("write", path="c.txt", content="the same\n")
    receipt = json.loads(repo.quire("commit", "-am", "Add", "--json").stdout)["receipt"]
    assert [each["runId"] for each in receipt["runs"]] == [repo.receipts[1]["runId"]]


def test_all_names_the_new_files_and_holds_back_what_may_be_a_secret(repo):
    repo.put({"deep/.env": "KEY=made-up\n", "a.txt": "new\n"})
    repo.put({".env.example": "", "credentials.py": ""})
    assert "deep/.env may hold a secret" in repo.quire("commit", "-am", "Add", expect=2).stderr
    assert repo.git("diff", "--cached", "--name-only") == ""
    repo.git("add", "deep/.env")
    assert (
        "\nNew files: .env.example, credentials.py\n" in repo.quire("commit", "-am", "Add").stdout
    )
    assert repo.git("status", "--porcelain") == ""


def test_a_commit_says_that_it_cannot_speak_for_a_run_in_progress(repo):
    repo.serve(calls("bash", command="touch new; sleep 600"))
    with repo.start("run", "--autonomy", "full-auto", "Go.") as process:
        wait_for(repo.sleepers)
        told = repo.quire("commit", "-am", "Add").stderr
        process.terminate()
    assert f"Run {repo.receipts[0]['runId']} is still at work here" in told


def test_two_people_share_their_notes(repo):
    origin = repo.root / "origin"
    repo.git("clone", "--bare", ".", origin)
    for name in ("one", "two"):
        repo.git("clone", "-c", "user.name=T", "-c", "user.email=t@t", origin, repo.root / name)
        repo.project = repo.root / name
        repo.put({name: ""})
        roles(repo)
        if name == "two":
            repo.git("fetch", "origin", FETCHED)
            repo.git("notes", "--ref=quire", "merge", "quire-origin")
        repo.git("push", "origin", "HEAD", "refs/notes/quire")
    shutil.rmtree(repo.home / "state")
    for revision in ("HEAD", "HEAD~"):
        repo.quire("receipt", "verify", "--commit", revision, cwd=origin)


async def test_a_commit_that_a_hook_adds_is_left_alone(repo):
    await repo.play(MEND, TEST)
    hook(repo, "post-commit", "rm $0; git commit --allow-empty -m Afterwards")
    repo.git("config", "commit.cleanup", "strip")
    repo.quire("commit", "-am", "#12 is mended")
    assert repo.git("log", "-2", "--format=%s") == "Afterwards\n#12 is mended\n"
    assert "Quire" not in repo.git("log", "-1")
    repo.quire("receipt", "verify", "--commit", "HEAD~")


async def test_testing_the_users_change_is_not_authorship(repo):
    repo.put({"a.txt": "good\n"})
    await repo.play(TEST)
    assert roles(repo) == ["Tested-by"]


async def test_a_part_of_what_was_tested_is_not_tested(repo):
    await repo.play(MEND, call("write", path="needed.txt", content="x\n"), TEST)
    repo.git("add", "a.txt")
    assert "No Tested-by: no check has run" in repo.quire("commit", "-m", "Half").stdout
    assert roles(repo) == ALL


async def test_authorship_lasts_while_the_runs_lines_do(repo):
    line = "a line that is long enough to count\n"
    await repo.use("write", path="c.txt", content=line)
    repo.put({"c.txt": f"{line}and the user's\n"})
    assert roles(repo) == AUTHORED
    repo.put({"c.txt": f"{line}only the user's\n"})
    assert roles(repo) == []


@pytest.mark.parametrize("touched", [False, True])
@pytest.mark.parametrize("kind", ["filtered", "uncopied", "submodule", "subproject"])
async def test_files_that_a_snapshot_holds_otherwise_count_while_untouched(repo, kind, touched):
    top, odd = repo.project, "odd/data"
    if kind == "submodule":
        repo.git("init", "odd")
        repo.put({odd: "1\n"})
        repo.git("-C", "odd", "add", "data")
        repo.git("-C", "odd", "commit", "-m", "Data")
        repo.git("add", "odd")
    elif kind == "uncopied":
        repo.commit({(odd := "forced.o"): "1\n"})
    else:
        repo.commit({".gitattributes": "data text eol=crlf\n", odd: "1\r\n"})
    if kind == "subproject":
        repo.commit({"part/Makefile": MAKEFILE, "part/a.txt": "bad\n"})
        repo.project = top / "part"
    await repo.play(MEND, TEST)
    if touched:
        (top / odd).write_bytes(b"2\r\n")
    if touched and kind == "submodule":
        repo.git("-C", "odd", "commit", "-am", "More")
    assert roles(repo) == (AUTHORED if touched else ALL)


async def test_only_sound_receipts_are_evidence(repo):
    await repo.play(MEND, TEST)
    repo.receipt_file(repo.receipts[0]["runId"]).write_text("{}")
    assert roles(repo, message=f"Mend\n\nTested-by: {QUIRE}\nreviewed-by: {QUIRE.upper()}") == []
    assert "eviewed" not in repo.git("log", "-1")


async def test_a_hook_that_changes_the_files_takes_tested_by_away(repo):
    await repo.play(MEND, TEST)
    hook(repo, "pre-commit", "echo formatted >> b.txt; git add b.txt; echo once >> .git/ran")
    assert roles(repo) == AUTHORED
    assert (repo.text(".git/ran"), repo.git("rev-list", "--count", "HEAD")) == ("once\n", "2\n")


def test_a_hook_that_refuses_is_quoted_and_nothing_is_left(repo):
    hook(repo, "pre-commit", "echo 'line too long'; exit 1")
    repo.put({"a.txt": "x\n"})
    assert "line too long" in repo.quire("commit", "-am", "Mend", expect=1).stderr
    assert repo.git("rev-list", "--count", "--all") == "1\n"
    assert not list(repo.home.glob("state/commits/*"))


async def test_the_travelling_receipt_holds_no_task_place_or_credential(repo):
    check = call("bash", command=f"cd {repo.project} && LOGIN=hunter2 N=2 make test")
    await repo.play(MEND, check, text="A private task.")
    assert roles(repo) == ALL
    shown = repo.quire("receipt", "show", "--commit", "HEAD", "--json").stdout
    assert "LOGIN=[hidden] N=2 make test" in shown
    assert not [word for word in ("hunter2", "private", str(repo.root)) if word in shown]
    host = re.escape(os.uname().nodename)  # a short one turns up within random ids
    assert not re.search(f'["@/]{host}[":_./]', shown)


async def test_the_settings_and_no_note(repo):
    await repo.play(MEND, TEST)
    repo.configure(autoCheck=False, attribution={"coAuthor": False})
    assert roles(repo, "-a", "--no-note") == ["Assisted-by", "Tested-by"]
    assert not repo.git("for-each-ref", "refs/notes")
    repo.configure(autoCheck=False, attribution={"gitCommits": False})
    repo.put({"a.txt": "x\n"})
    assert "attribution.gitCommits is off" in repo.quire("commit", "-am", "Plain").stdout
    assert repo.git("log", "-1", "--format=%B").strip() == "Plain"


def test_a_first_commit_with_a_message_as_windows_saves_it(rig):
    rig.git("init")
    rig.git("config", "user.name", "Test")
    rig.git("config", "user.email", "test@example.org")
    rig.put({"a.txt": "a\n", "../message": "\ufeffCafé\r\n\r\nSigned-off-by: T <t@t>\r\n\r\n"})
    rig.quire("commit", "--all", "-F", "../message")
    assert rig.git("log", "--format=%B").startswith("Café\n\nSigned-off-by: T <t@t>\nQuire-Evid")
    rig.quire("receipt", "verify", "--commit", "HEAD")


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["commit"], "either -m or -F"),
        (["commit", "-m", " "], "message is empty"),
        (["commit", "-m", "Nothing"], "nothing to commit"),
        (["receipt", "verify", "--commit", "--all"], "is not a commit"),
    ],
)
def test_a_slip_is_explained(repo, words, told):
    assert told in repo.quire(*words, expect=2).stderr


def test_commit_and_view_in_the_terminal(repo):
    edit = calls("edit", path="a.txt", edits=[{"oldText": "bad", "newText": "good"}])
    repo.serve(calls("read", path="a.txt"), edit, calls("verify", check="test"), says("Mended."))
    terminal = Tmux(repo)
    terminal.send("Mend it.")
    terminal.expect("Mended.")
    terminal.send("/commit Mend a")
    terminal.expect("All changes")
    terminal.press("Enter")
    terminal.expect(f"Tested-by: {QUIRE}")
    terminal.send("/view")
    terminal.expect("completed · checked")
    terminal.press("Enter")
    terminal.expect("passed (exit 0): test")
    run = repo.receipts[0]["runId"]
    terminal.send(f"/view verify {run}")
    terminal.expect("Verified.")
    repo.receipt_file(run).write_text("{}")
    terminal.send(f"/view verify {run}")
    terminal.expect("NOT verified.")
    terminal.send("!git commit --allow-empty -m Mine")
    terminal.expect("] Mine")
    assert repo.git("log", "-1", "--format=%B").strip() == "Mine"
