"""Commands in a whole sandbox, and the folders and hosts that they can ask for."""

import os
import time
from pathlib import Path

import pytest
from safety.test_policy import COMMANDS, DAMAGE, judge, verdict, write_user_rules
from support.rig import answering, need

from quire import Runs, Writes, events
from quire.core.effects import Grant
from quire.testing import ScriptedModel, call, say

CONFINED = {"is_confined": True}
REMOTE = (
    "deny git-force-push",
    "deny cloud-delete",
    "deny sql-delete-all",
    "ask git-remote-delete",
    "ask cloud-iam",
)


def verdicts(rig, commands, autonomy="auto-edit", **more):
    return {verdict(rig, each, autonomy, **CONFINED | more) for each in commands}


@pytest.mark.parametrize("autonomy", ["auto-edit", "full-auto"])
def test_whatever_stays_inside_runs_unasked(rig, autonomy):
    held = ("fork-bomb", "sudo-rm", "signing", "other-user", "scheduler", "secret_path_bash")
    cases = {**DAMAGE, **{expected: each for (_, expected), each in COMMANDS.items()}}
    commands = [c for name, each in cases.items() if not name.strip().endswith(held) for c in each]
    commands = [each for each in commands if each != "squeue"]
    commands += ["git diff --stat -- .env", "source ~/.bashrc", "make install PREFIX=~/.local"]
    commands += ["rm -rf .venv dist README.md .git", "cp .env.example words/.env.words"]
    found = {c[:80]: verdict(rig, c, autonomy, **CONFINED) for c in commands}
    assert found == dict.fromkeys(found, "allow")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (":(){ :|:& };:", "deny damage-control:fork-bomb"),
        ("cat ../other/.env", "deny secret_path_bash"),
        ("cat .git/config", "deny secret_path_bash"),
        ("sbatch job.sh", "ask scheduler"),
        ("rm -rf build; sbatch job.sh", "deny damage-control:rm-recursive-or-force"),
        ("sudo make install", "ask other-user"),
        ("git commit -S -m a", "ask signing"),
    ],
)
def test_what_the_sandbox_cannot_make_safe_is_still_judged(rig, command, expected):
    assert verdict(rig, command, **CONFINED) == expected


@pytest.mark.parametrize("more", [{"unsandboxed": True}, {"node": "a"}])
def test_a_command_that_runs_elsewhere_is_judged_by_its_look(rig, more):
    effect = Runs("rm -rf build", str(rig.project), **more)
    assert verdict(rig, effect, **CONFINED) == "deny damage-control:rm-recursive-or-force"


def test_the_lower_levels_keep_their_meaning(rig):
    assert verdicts(rig, ["ls", "rm -rf build"], "suggest") == {"ask autonomy:recognised"}
    assert verdicts(rig, ["ls", "rm -rf build"], "read-only") == {"deny autonomy:recognised"}
    grants = frozenset({Grant("command", "ls")})
    assert verdicts(rig, ["ls -l"], "suggest", grants=grants) == {"allow granted"}
    hiding = ["ls; $X", "ls; > a", "ls | sh", "ls; PATH=."]
    assert verdicts(rig, hiding, "suggest", grants=grants) == {"ask autonomy:recognised"}


@pytest.mark.parametrize("case", REMOTE)
def test_damage_to_other_hosts_is_judged_once_one_is_allowed(rig, case):
    expected = case.replace(" ", " damage-control:")
    assert verdicts(rig, DAMAGE[case], hosts=["example.org"]) == {expected}


def test_with_a_host_a_push_asks_and_a_local_database_does_not(rig):
    hosts = ["example.org"]
    assert verdicts(rig, ["git push"], hosts=hosts) == {"ask autonomy:outward"}
    assert verdicts(rig, ["git push"], "full-auto", hosts=hosts) == {"allow"}
    assert verdicts(rig, ["sqlite3 a 'drop table a'", "rm -r a"], hosts=hosts) == {"allow"}


def test_the_users_own_rules_hold_however_a_command_is_spelt(rig):
    write_user_rules(rig, deny=["make deploy", "curl"], ask=["git push"], noDeletePaths=["out"])
    assert verdicts(rig, ["make deploy", "x=$(make deploy)"]) == {"deny deny:make deploy"}
    disguised = [
        "$MAKE deploy",
        "${MAKE:-make} deploy",
        "for t in $ALL; do make $t; done",
        'f() { make "$@"; }',
        "echo make deploy | sh",
        "alias d='make deploy'",
    ]
    assert verdicts(rig, disguised) == {"ask deny:make deploy"}
    assert verdicts(rig, ["c=curl; $c x"]) == {"ask deny:curl"}
    assert verdicts(rig, ["git push", "git $(echo push)"]) == {"ask ask:git push"}
    assert verdicts(rig, ["rm -rf out"]) == {"deny path-policy:noDeletePaths"}
    harmless = ["${CC:-cc} a.c", "make -j$N", "make all $X", "echo make deploy", "$CC curl.c"]
    assert verdicts(rig, harmless) == {"allow"}


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"folders": ("/opt/runs",)}, "ask folder"),
        ({"folders": ("/scratch/me/a", "/var/tmp/a")}, "allow"),
        ({"folders": ("/scratch",)}, "ask folder"),
        ({"folders": ("/",)}, "deny folder"),
        ({"folders": ("/usr/local",)}, "deny folder"),
        ({"hosts": ("example.org",)}, "allow"),
        ({"hosts": ("example.com",)}, "ask host"),
    ],
)
def test_a_new_folder_or_host_asks_even_at_full_auto(rig, asked, expected):
    held = {"folders": [rig.root.parents[-1] / "scratch/me"], "hosts": ["example.org"]}
    assert verdict(rig, Runs("make", str(rig.project), **asked), **CONFINED, **held) == expected


def test_tools_may_write_in_a_granted_folder_but_not_in_its_git(rig):
    held = {"folders": [rig.root / "lib"]}
    assert judge(rig, Writes(f"{rig.root}/lib/a.c"), "auto-edit", **held).verdict == "allow"
    for name in ("lib/.git/hooks/a", "other/a.c"):
        assert judge(rig, Writes(f"{rig.root}/{name}"), **held).verdict == "ask"


@pytest.mark.system
@pytest.mark.parametrize(
    ("scope", "asked"), [("once", [2, 4]), ("session", [1, 2]), ("always", [1, 1])]
)
async def test_a_host_is_asked_for_again_only_once_its_grant_has_ended(rig, scope, asked):
    need("bwrap")
    for count in asked:
        asking = (call("bash", command=f"echo {n}", hosts=["files.test"]) for n in range(2))
        async with rig.open(ScriptedModel(*asking, say("Done.")), attended=True) as session:
            answering(session, allow=True, scope=scope)
            await session.run("Go.")
        grants = [each.grants for each in rig.seen(events.ApprovalRequested)]
        assert grants == [(Grant("host", "files.test"),)] * count


async def write_twice(rig, outside, scope):
    """Write outside the project by asking for the folder, and then without asking."""
    first = call("bash", command=f"echo 1 > {outside}/a", folders=[str(outside)])
    model = ScriptedModel(first, call("bash", command=f"echo 2 > {outside}/b"), say("Done."))
    async with rig.open(model, attended=True, autonomy="auto-edit") as session:
        answering(session, allow=True, scope=scope)
        await session.run("Go.")
    return rig.seen(events.ToolEnded)[-1].message.text


@pytest.mark.system
@pytest.mark.parametrize("scope", ["once", "session", "always"])
async def test_a_folder_is_open_for_as_long_as_it_was_granted_and_is_undone(rig, outside, scope):
    need("bwrap")
    rig.configure(autoCheck=False)
    (outside / "a").write_text("mine\n")
    told = await write_twice(rig, outside, scope)
    (request,) = rig.seen(events.ApprovalRequested)
    assert (request.grants, request.unsandboxed) == ((Grant("folder", str(outside)),), False)
    assert (outside / "a").read_text() == "1\n"
    assert (outside / "b").exists() == (scope != "once")
    assert (f'options={{"folders":["{outside}"]}}' in told) == (scope == "once")
    rig.quire("undo")
    assert [(each.name, each.read_text()) for each in outside.iterdir()] == [("a", "mine\n")]
    await rig.bash(f"echo 3 > {outside}/c")
    assert (outside / "c").exists() == (scope == "always")


@pytest.mark.system
async def test_asking_for_a_folder_in_the_project_opens_nothing(rig):
    need("bwrap")
    rig.commit({".quire/agents/a.md": "mine\n"})
    await rig.bash("echo 1 > .quire/agents/a.md", folders=[".quire/agents"])
    assert rig.text(".quire/agents/a.md") == "mine\n"


@pytest.mark.system
async def test_an_added_folder_lasts_for_its_session(rig, outside):
    need("bwrap")
    await rig.play(call("write", path=f"{outside}/a", content="1"), add_dirs=[outside])
    await rig.play(call("bash", command=f"echo 2 > {outside}/b"), resume=True)
    assert sorted(each.name for each in outside.iterdir()) == ["a", "b"]
    said = rig.quire("run", "--add-dir", outside / "none", "Go.", expect=2).stderr
    assert "does not exist" in said


@pytest.mark.system
@pytest.mark.parametrize("sandbox", [{"backend": "off"}, {"network": True}])
async def test_a_weaker_sandbox_keeps_its_caution(rig, sandbox):
    rig.configure(sandbox=sandbox)
    rig.put({"build/a": ""})
    assert "rm-recursive-or-force" in await rig.bash("rm -rf build")


@pytest.mark.system
async def test_a_rule_holds_through_what_the_shell_remembers(rig):
    need("bwrap")
    write_user_rules(rig, deny=["make deploy"])
    rig.put({"env.sh": 'ship() { make deploy; }; CMD="make deploy"; CC=cc'})
    commands = ["source env.sh", "$CMD", "ship", "$CC --version"]
    ended = await rig.play(*(call("bash", command=each) for each in commands))
    assert [each.outcome == "blocked" for each in ended] == [False, True, True, False]


@pytest.mark.system
async def test_deleting_what_undo_has_no_copy_of_asks(rig):
    need("bwrap")
    store = Path.home() / ".julia/compiled"
    store.mkdir(parents=True)
    rig.configure(undo={"exclude": ["runs/big", "*.chk"]})
    for target in ("runs/big", "runs", "a.chk", store / "org"):
        assert "[rule unsaved]" in await rig.bash(f"rm -rf {target}")
    assert await rig.bash("rm -rf build; echo 1 > a.chk") == "(no output)"


@pytest.mark.system
async def test_a_granted_folder_keeps_its_programs_hooks_and_policy(rig, outside):
    need("bwrap")
    kept = ["bin/squeue", "lib/.git/hooks/pre-commit", "lib/.git/config", ".quire/safety.yaml"]
    for name in kept:
        (outside / name).parent.mkdir(parents=True, exist_ok=True)
        (outside / name).write_text("")
    os.environ["PATH"] += f":{outside}/bin"
    command = f"cd {outside}; for f in {' '.join(kept)} free; do echo 1 > $f; done"
    await rig.play(call("bash", command=command), add_dirs=[outside])
    assert [(outside / name).read_text() for name in (*kept, "free")] == ["", "", "", "", "1\n"]


@pytest.mark.system
async def test_a_granted_home_gets_no_new_dot_files(rig, outside):
    need("bwrap")
    os.environ["HOME"] = str(outside)
    command = "for f in .bash_profile .ssh notes; do mkdir ~/$f; done"
    await rig.play(call("bash", command=command), add_dirs=[outside])
    assert {each.name for each in outside.iterdir()} - {".cache"} == {"notes"}


@pytest.mark.system
async def test_write_roots_hold_in_granted_folders(rig, outside):
    need("bwrap")
    plain = call("bash", command=f"touch {outside}/a")
    asking = call("bash", command=f"touch {outside}/a", folders=[str(outside)])
    ended = await rig.play(plain, asking, add_dirs=[outside], write_roots=[])
    assert ([each.outcome for each in ended][1], list(outside.iterdir())) == ("blocked", [])


@pytest.mark.system
async def test_commands_can_remove_what_they_made(rig):
    need("bwrap")
    make = call("bash", command="mkdir out; echo A=1 > out/.env; git init -q clone")
    ended = await rig.play(make, call("bash", command="rm -rf out clone"))
    assert ([each.outcome for each in ended], list(rig.project.iterdir())) == (["ok", "ok"], [])


@pytest.mark.system
async def test_a_file_that_the_user_has_filled_in_is_hidden_from_scripts_again(rig):
    def fill_in(_):
        rig.put({".env": "PLACE=mine\n"})
        os.utime(rig.project / ".env", (time.time() + 5,) * 2)
        return call("bash", command="grep -r PLACE .")

    need("bwrap")
    rig.configure(autoCheck=False)
    ended = await rig.play(call("bash", command="echo PLACE= > .env"), fill_in)
    assert "mine" not in ended[-1].message.text


@pytest.mark.system
async def test_the_folder_of_a_tracked_secret_is_not_moved(rig):
    need("bwrap")
    rig.commit({"svc/.env": "PORT=8000\n", "svc/a.c": ""})
    assert "may not delete" in await rig.bash("git mv svc service && git commit -qam Move")
    assert await rig.bash("git mv svc/a.c . && git commit -qam Move") == "(no output)"
    assert rig.git("show", "HEAD:svc/.env") == "PORT=8000\n"


@pytest.mark.system
async def test_a_loops_variable_is_not_taken_for_a_secret(rig):
    need("bwrap")
    first = call("bash", command="for token in solver.f90; do :; done")
    ended = await rig.play(first, call("bash", command="echo error in solver.f90"))
    assert ended[1].message.text == "error in solver.f90"


@pytest.mark.parametrize(("name", "expected"), [(".local", "ask folder"), (".ssh", "deny folder")])
def test_a_dot_folder_can_be_asked_for_unless_it_holds_credentials(rig, name, expected):
    effect = Runs("make", str(rig.project), folders=(str(Path.home() / name),))
    assert verdict(rig, effect, **CONFINED) == expected


@pytest.mark.system
async def test_git_stashes_beside_a_hidden_file_whose_size_the_index_has_lost(rig):
    need("bwrap")
    rig.commit({".env": "PORT=8000\n", "a": "1\n"})
    rig.git("read-tree", "HEAD")
    rig.put({".env": "PORT=8001\n", "a": "2\n"})
    model = ScriptedModel(call("bash", command="git stash -q"), say("Done."))
    await rig.run(model)
    assert (rig.text("a"), rig.text(".env")) == ("1\n", "PORT=8001\n")
    assert "only a placeholder for .env" in str(model.requests[1].messages)
    assert "may hold secrets: .env" in await rig.use("git", op="diff")


@pytest.mark.system
@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("git branch -m other", "Git's config is read-only"),
        ("curl -sS localhost:9", "Start the server as a job"),
        ("touch ~/notes", '{"folders":["PATH"]}'),
        ("touch ~/a/../b/notes", '/b"]}'),
    ],
)
async def test_a_hint_says_what_to_do(rig, outside, command, hint):
    need("bwrap", "curl")
    os.environ["HOME"] = str(outside)
    for name in "ab":
        (outside / name).mkdir()
    rig.commit({"a": ""})
    assert hint in await rig.bash(command)
