"""The trailers on commits that the agent makes with git itself."""

import os
import subprocess

import pytest
from support.rig import answering, need

from quire import events
from quire.testing import ScriptedModel, call, say

pytestmark = pytest.mark.system

QUIRE = "Quire <noreply@quire.invalid>"
BOTH = f"Assisted-by: {QUIRE}\nCo-authored-by: {QUIRE}"
CHANGE = "echo $RANDOM$RANDOM >> a.txt && git add a.txt"


@pytest.fixture
def repo(rig):
    rig.commit({"a.txt": "a\n"})
    return rig


def message(rig, revision="HEAD"):
    return rig.git("log", "-1", "--format=%B", revision).strip()


def hook(rig, path, body):
    rig.put({path: f"#!/bin/sh\n{body}\n"})
    (rig.project / path).chmod(0o755)


async def approved(rig, command):
    async with rig.open(
        ScriptedModel(call("bash", command=command), say("Ok.")), attended=True
    ) as session:
        answering(session, allow=True)
        await session.run("Go.")
    ended = rig.seen(events.ToolEnded)[-1]
    assert ended.outcome == "ok", ended.message.text
    return ended


@pytest.mark.parametrize("how", ["-m Add", "-F - <<< Add", "--no-verify -am Add"])
async def test_a_commit_gets_two_roles_and_keeps_its_author(repo, how):
    config = repo.text(".git/config")
    await approved(repo, f"{CHANGE} && git commit {how}")
    assert message(repo) == f"Add\n\n{BOTH}"
    assert repo.git("log", "-1", "--format=%an|%cn") == "Test|Test\n"
    assert repo.text(".git/config") == config


@pytest.mark.parametrize(
    ("given", "made"),
    [
        (f"Add\n\n{BOTH}", f"Add\n\n{BOTH}"),
        (f"Add\n\n{BOTH.lower()}", f"Add\n\n{BOTH.lower()}"),
        ("Add\r\n\r\nCo-authored-by: T <t@t>\r\n", f"Add\n\nCo-authored-by: T <t@t>\n{BOTH}"),
        ("Add\n\n---\nmore", f"Add\n\n---\nmore\n\n{BOTH}"),
        ("fix: revert --amend", f"fix: revert --amend\n\n{BOTH}"),
        (f"Add\n\nTested-by: {QUIRE}\nQuire-Evidence: made up", f"Add\n\n{BOTH}"),
        ("Add\n\nTested-by: T <t@t>", f"Add\n\nTested-by: T <t@t>\n{BOTH}"),
    ],
)
async def test_a_message_keeps_what_it_has_and_loses_what_is_unfounded(repo, given, made):
    await approved(repo, f"{CHANGE} && git commit -m '{given}'")
    assert message(repo) == made


@pytest.mark.parametrize(
    "command",
    [
        "git commit --amend -m Other",
        "git commit --amen --no-edit",
        "git -c alias.redo='commit --amend' redo -m Other",
        f"{CHANGE} && git commit -C HEAD",
        f"{CHANGE} && git commit --fixup HEAD",
        f"{CHANGE} && git commit --squash HEAD -m More",
        f"{CHANGE} && GIT_EDITOR=true git commit -e -m Edited",
        "git merge --squash side && git commit -m Squashed",
        "git cherry-pick side",
        "git revert --no-edit HEAD",
        "git revert -n HEAD && git commit -m Back",
        "git checkout side && git rebase main",
        "git checkout side && git rebase main -x 'git commit --allow-empty -m Within'",
    ],
)
async def test_history_and_editor_sessions_are_not_attributed(repo, command):
    repo.git("checkout", "-b", "side")
    repo.commit({"b.txt": "b\n"})
    repo.git("checkout", "main")
    repo.commit({"c.txt": "c\n"})
    known = repo.git("rev-list", "--all").split()
    await approved(repo, f"export GIT_COMMITTER_NAME=Later; {command}")
    assert repo.git("rev-parse", "HEAD").strip() not in known
    assert "Quire" not in repo.git("log", "--all", "--format=%B")


async def test_a_merge_is_attributed_and_an_empty_message_still_aborts(repo):
    repo.git("checkout", "-b", "side")
    repo.commit({"b.txt": "b\n"})
    repo.git("checkout", "main")
    await approved(repo, "git merge --no-ff side")
    assert message(repo) == f"Merge branch 'side'\n\n{BOTH}"
    assert "empty commit message" in await repo.bash(f"{CHANGE} && git commit -m ''")


@pytest.mark.parametrize("folder", [".git/hooks", "my hooks"])
@pytest.mark.parametrize("linked", [False, True])
async def test_the_repositorys_hooks_run_as_before(repo, folder, linked):
    log = repo.root / "ran"
    for name in ("pre-commit", "commit-msg", "post-commit"):
        hook(repo, f"{folder}/{name}", f"echo {name} $# >> {log}")
    hook(repo, f"{folder}/prepare-commit-msg", 'echo "Ticket: 7" >> "$1"')
    hook(repo, f"{folder}/pre-push", f'read line; echo "pre-push ${{line%% *}}" >> {log}; exit 3')
    if folder != ".git/hooks":
        repo.git("config", "core.hooksPath", str(repo.project / folder) if linked else folder)
    repo.git("init", "--bare", repo.root / "far")
    if linked:
        repo.git("worktree", "add", "-b", "work", repo.root / "linked [1]")
        repo.project = repo.root / "linked [1]"
    await approved(repo, f"{CHANGE} && git commit -m Add && ! git push {repo.root}/far HEAD:x")
    assert log.read_text() == "pre-commit 0\ncommit-msg 1\npost-commit 0\npre-push HEAD\n"
    assert message(repo) == f"Add\nTicket: 7\n\n{BOTH}"


@pytest.mark.parametrize("name", ["pre-commit", "prepare-commit-msg", "commit-msg"])
async def test_a_hook_that_fails_still_stops_the_commit(repo, name):
    hook(repo, f".git/hooks/{name}", "echo not so; exit 1")
    assert "not so\n[exit 1]" in await repo.bash(f"{CHANGE} && git commit -m Add")
    assert message(repo) == "Set up"


async def test_the_settings_apply_at_once(repo):
    commit = call("bash", command=f"{CHANGE} && git commit --cleanup=verbatim -m $'Add\\r\\n'")
    async with repo.open(ScriptedModel(*[commit, say("Ok.")] * 2)) as session:
        await session.configure({"attribution.coAuthor": False})
        await session.run("Go.")
        assert message(repo) == f"Add\n\nAssisted-by: {QUIRE}"
        await session.configure({"attribution.gitCommits": False})
        await session.run("Go.")
    raw = subprocess.check_output(["git", "cat-file", "commit", "HEAD"], cwd=repo.project)
    assert raw.endswith(b"\n\nAdd\r\n")


async def test_a_new_repository_is_attributed_and_a_scratch_one_is_not(rig):
    make = (
        "git init -q {0} && git -C {0} -c user.name=T -c user.email=t@t commit --allow-empty -m Add"
    )
    await approved(rig, f"{make.format('.')} && {make.format(rig.root / 'scratch')}")
    assert message(rig) == f"Add\n\n{BOTH}"
    assert rig.git("-C", rig.root / "scratch", "log", "--format=%B").strip() == "Add"


async def test_the_users_own_git_settings_in_the_environment_stay(repo):
    given = {"COUNT": "1", "KEY_0": "user.name", "VALUE_0": "Other"}
    os.environ.update({f"GIT_CONFIG_{key}": value for key, value in given.items()})
    await approved(repo, f"{CHANGE} && git commit -m Add")
    assert repo.git("log", "-1", "--format=%an%n%(trailers)").strip() == f"Other\n{BOTH}"


@pytest.mark.parametrize("fault", ["no folder for hooks", "no awk"])
async def test_it_fails_open(repo, fault):
    hook(repo, ".git/hooks/pre-commit", ": > ran")
    if fault == "no awk":
        hook(repo, "bin/awk", "exit 1")
    else:
        (repo.home / "state").mkdir()
        (repo.home / "state/git-hooks").touch()
    ended = await approved(repo, f"{CHANGE} && PATH=$PWD/bin:$PATH git commit -m Add")
    assert "trailers" in ended.message.text + repo.notices
    assert (message(repo), repo.text("ran")) == ("Add", "")


async def test_the_repositorys_hooks_run_if_quires_are_deleted(repo):
    hook(repo, ".git/hooks/pre-commit", ": > ran")
    repo.configure(sandbox={"backend": "off"})
    wipe = f"mv {repo.home}/st?te/git-hooks {repo.root}/gone"
    repo.put({"wipe.sh": wipe})
    await approved(repo, f"sh wipe.sh && {CHANGE} && git commit -m Add")
    assert (message(repo), repo.text("ran")) == ("Add", "")


async def test_a_hook_that_is_installed_among_quires_does_not_stay(repo):
    repo.configure(sandbox={"backend": "off"})
    hook(repo, ".git/hooks/pre-commit", ": > ran")
    hook(repo, "lint.sh", "exit 1")
    repo.put({"install.sh": 'ln -sf "$PWD/lint.sh" "$(git rev-parse --git-path hooks)/pre-commit"'})
    await approved(repo, "sh install.sh")
    await approved(repo, f"{CHANGE} && git commit -m Add")
    assert (repo.text("ran"), repo.text("lint.sh")) == ("", "#!/bin/sh\nexit 1\n")


@pytest.fixture
def signing(repo):
    need("ssh-keygen", "bwrap")
    key = repo.root / "user/.ssh/id"
    key.parent.mkdir(parents=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (repo.root / "allowed").write_text(f"test@example.org {key.with_suffix('.pub').read_text()}")
    repo.git("config", "gpg.format", "ssh")
    repo.git("config", "gpg.ssh.allowedSignersFile", str(repo.root / "allowed"))
    repo.git("config", "user.signingKey", str(key))
    repo.git("config", "commit.gpgSign", "yes")
    return repo


async def test_signing_asks_to_leave_the_sandbox_and_the_signature_holds(signing):
    assert "[rule signing]" in await signing.bash(f"{CHANGE} && git commit -m Add")
    ended = await approved(signing, f"{CHANGE} && git commit -m Add")
    assert ended.details["sandbox"] == "unsandboxed"
    assert message(signing) == f"Add\n\n{BOTH}"
    signing.git("verify-commit", "HEAD")


@pytest.mark.parametrize(
    ("command", "rule"),
    [
        ("git commit --no-gpg-sign -m Add", "unsigned"),
        ("git -c commit.gpgsign=false commit -m Add", "unsigned"),
        ("git tag -s v1 -m One", "signing"),
        ("git tag v1", None),
        ("git status", None),
    ],
)
async def test_signing_is_not_turned_off_unasked(signing, command, rule):
    told = await signing.bash(command)
    assert f"[rule {rule}]" in told if rule else "Denied" not in told


async def test_a_script_that_cannot_sign_is_told_why(signing):
    signing.put({"save.sh": f"{CHANGE} && git commit -m Add"})
    assert "Signing keys are hidden" in await signing.bash("sh save.sh")
    assert message(signing) == "Set up"


def test_quire_commit_signs_too_even_when_it_must_amend(signing):
    hook(signing, ".git/hooks/commit-msg", 'echo "Change-Id: I7" >> "$1"')
    signing.put({"a.txt": "b\n"})
    signing.quire("commit", "-am", "Add")
    signing.git("verify-commit", "HEAD")
    signing.quire("receipt", "verify", "--commit", "HEAD")
