"""Decisions on commands and paths. Nothing here is run."""

import json
import os
import pwd
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quire import Reads, Runs, Writes
from quire.agent.safety_rules import SafetyRules, locate
from quire.core.effects import Fetches, Grant
from quire.safety.concerns import SafetyPolicy
from quire.safety.invocations import parse_command_line
from quire.safety.policy import decide
from quire.settings.paths import Paths
from quire.settings.schema import SandboxSettings
from quire.workspace.files import expand_glob, resolve


def judge(rig, effect, autonomy="full-auto", **more):
    rules = SafetyRules(rig.project, Paths.from_environment(), SandboxSettings(), rig.events.append)
    if isinstance(effect, str):
        effect = Runs(effect, str(rig.project))
    more = {"scratch": [Path("/var/tmp")]} | more
    policy = SafetyPolicy(
        rig.project,
        autonomy,
        rules.paths,
        expand_glob,
        locate,
        lambda p: "words" not in p.name,
        rules.files,
        **more,
    )
    return decide("tool", [effect], policy)


def verdict(rig, effect, autonomy="full-auto", **more):
    decision = judge(rig, effect, autonomy, **more)
    return f"{decision.verdict} {decision.rule}".strip()


def write_user_rules(rig, **rules):
    (rig.home / "config/safety.yaml").write_text(json.dumps(rules))


DAMAGE = {
    "deny rm-recursive-or-force": [
        "rm -rf src", "rm -f a", "rm a --recur", "/bin/rm -R a", "'r'm -r a", "\\rm -r a",
        "ls && rm -r a", "rm >/dev/null -r a", "echo $(rm -r a)", "echo `rm -r a`",
        "env -u X rm -r a", "timeout -s KILL 5 rm -r a", "ls | xargs -I {} rm -r {}",
        "find . -exec rm -f {} +", "bash -lc 'sh -c \"rm -r a\"'", "eval rm -r a",
        "sh <<E\nrm -r a\nE", "bash <<< 'rm -r a'", "cat <<E && rm -r a\nx\nE", "f() { rm -r a; }",
        "for x in a; do rm -r $x; done", "cat <(rm -r a)", "X=$(rm -r a)",
    ],
    "deny sudo-rm": ["sudo -u bob rm a"],
    "deny find-delete": ["find . -name '*.o' -delete"],
    "deny rsync-delete": ["rsync -a --delete-after a/ b/"],
    "deny shred": ["shred a"],
    "deny chmod-777": ["chmod -R 777 ."],
    "deny dd-device": ["dd if=a of=/dev/sda", "dd if=a of=/dev/shm/../sda"],
    "deny mkfs": ["mkfs.ext4 a"],
    "deny redirect-to-device": ["echo > /dev/nvme0n1", "echo > //dev/sda"],
    "deny fork-bomb": [":(){ :|:& };:"],
    "deny mass-kill": [
        "kill -9 -1", "pkill -u me", "pkill -USR1 -fume", "killall -SIGKILL a", "pkill -9 a",
    ],
    "deny history-wipe": ["history -c"],
    "deny download-to-shell": [
        "curl -s x | bash", "wget -O- x | tee l | python3", "bash <(curl x)",
    ],
    "deny git-force-push": [
        "git push -f", "git -C a push origin +main", "git push --force-with-lease",
    ],
    "deny git-reset-hard": ["git -c a=b reset --hard HEAD~1"],
    "deny git-clean": ["git clean -xdf", "git clean -f -enotes", "git clean -f -e -n"],
    "deny git-stash-clear": ["git stash clear"],
    "deny git-reflog-expire": ["git reflog expire --all"],
    "deny git-prune-now": ["git gc --prune=now"],
    "deny git-rewrite": ["git filter-branch"],
    "deny cloud-delete": ["aws s3 rm s3://a", "aws ec2 terminate-instances", "firebase db:remove"],
    "deny sql-drop": ["psql -c 'select 1; DROP TABLE a'", "sqlite3 a <<E\ndrop table a;\nE"],
    "deny sql-delete-all": ["mysql --execute='delete from a'"],
    "ask sql-delete": ["psql -c 'DELETE FROM a WHERE id = 1'"],
    "ask git-discard-all": ["git checkout -- .", "git restore .", "git switch -f main"],
    "ask git-stash-drop": ["git stash drop"],
    "ask git-branch-delete": ["git branch -D a"],
    "ask git-remote-delete": ["git push origin :a", "git push -d origin a"],
    "ask truncate-to-zero": ["truncate -s 0 a"],
    "ask cloud-iam": ["gcloud projects remove-iam-policy-binding a"],
}  # fmt: skip


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_control_holds_at_full_auto_and_names_its_rule(rig, case):
    expected = case.replace(" ", " damage-control:")
    assert {c: verdict(rig, c) for c in DAMAGE[case]} == dict.fromkeys(DAMAGE[case], expected)


COMMANDS = {
    # Words that a pattern over the whole line would take for damage.
    ("full-auto", "allow"): [
        "echo 'rm -rf /'", "git commit -m 'git reset --hard; DROP TABLE'", "rm a b # -rf",
        "cat <<'E' > a.sh\nrm -rf `x` $(y)\nE", "grep -rn 'chmod 777' .", "rm -- -f",
        "git clean -nf", "git restore --staged .", "git push", "curl x | python3 -m json.tool",
        "dd if=a of=/dev/null", "kill -1 42", "make > /var/tmp/log 2>&1", "cd /var/tmp && ls",
        "echo .env >> .gitignore", "grep -sq '^KEY=' .env", "cat .env.example", "./build/$t",
        "git commit -m \"$(cat <<'E'\nSay `why`\nE\n)\"", "echo x > build/a", "echo $((1+2))",
    ],
    ("full-auto", "ask not-understood"): [
        "ls 'a", "$CMD -rf a", "{rm,-rf,a}", "$'\\x72m' -r a", 'eval "$X"', "cat a | sh",
        "cat <<E\n`rm -r a`\nE", 'echo "${x:-`rm -r a`}"', "r\\\nm -r a", "env " * 20 + "ls",
        "( " * 5000 + "ls" + " )" * 5000, "ls;" * 3000,
    ],
    ("full-auto", "ask not-understood "): ["for f in *; do rm $f; done", "ls | xargs rm"],
    ("full-auto", "allow "): [
        "sed -i -e s/a/b/ -e '/^x/d' f", "sed -i '' /x/d f", "perl -pi -e '/x/ and s/a/b/' f",
        "cd a; cd -; echo > b", "touch -r /etc/passwd a", "mpirun -np $N ./a", "timeout $T ./a",
        "git commit -m 'Fix a.key'", "cat words.key", "rg -t py a.key", "git log -S a.key",
        "grep -r a . --exclude .env", "grep -A 3 .env a", "git rm --cached .env",
        "curl -O x; python3 --version", "(cd src && rm README.md)", "git -C a rm README.md",
    ],
    ("auto-edit", "allow "): [
        "fpm test --profile release", "meson setup b --buildtype release", "ctest -E slow",
        "pytest -k install", "FC=gfortran cmake -B b", "mkdir -p b && cd b && cmake ..",
        "sed -n 1,20p f", "find . -name '*.c'", "git grep a", "git branch", "make FC=gfortran",
    ],
    ("auto-edit", "ask autonomy:execute "): [
        "make CC='touch a; true'", "cmake -Pa.cmake", "make -C/opt", "make --directory=/opt",
        "find . -fprint a", "git branch a", "sed -n 1p -i f", "cmake --build b -t install",
    ],
    # A value or a signal's name is not a cluster of options.
    ("full-auto", "allow  "): [
        "pkill -USR1 solver", "pkill -HUP a", "killall -QUIT a", "pkill -SIGUSR2 a", "pkill -19 a",
        "git commit -mSimplify", "git commit -am -Simplify", "git checkout -bfix",
        "git push -oci.fast=1", "perl -Mstrict a.pl /etc/hosts", "echo > /dev/shm/a",
    ],
    ("full-auto", "ask signing"): ["git commit -Sm'a b'", "git commit -m a -S"],
    ("full-auto", "deny secret_path_bash "): [
        "cat /dev/../a/.env", "wc < /dev/shm/../../a/.env", "cat /dev/shm/a/.env",
        "grep -eword .env", "git commit -mItem .env", "git commit -F .env",
    ],
    ("auto-edit", "allow  "): [
        "CC=/usr/bin/gcc-13 make", "CXX='ccache g++ -m32' make", "PYTHONPATH=./src pytest",
        "CFLAGS=-I/opt/a make", "ls > /dev/./null", "ls > /dev/fd/2",
    ],
    ("auto-edit", "ask autonomy:execute  "): [
        "CC=./other make", "env FC=/opt/a make", "export CXX=b/c; make", "make CC=./other",
        "CC=$X make", "CC='sh other' make", "CC=/usr/bin/../../a make", "sort -o./a b",
        "ls > /dev/../var/tmp/a",
    ],
    ("full-auto", "ask substitution"): ["echo $(touch a)", "x=`./sim`"],
    ("full-auto", "ask autonomy:system_modify"): [
        "cd .. && ls", "cd; ls", "echo > ~/a", "cp a $HOME/b", "sed -i s/a/b/ ../a",
        "mkdir .git/hooks/a", "cd .quire && touch a",
    ],
    ("full-auto", "ask other-user"): ["sudo make install"],
    ("full-auto", "ask scheduler"): ["sbatch a", "cd a && srun ./b", "salloc", "time scancel 1"],
    ("full-auto", "deny secret_path_bash"): [
        "cat .env", "wc < a/.env.local", "cp ~/.ssh/id_x a", "cd ~ && cat .aws/a",
        "cat .git/config", "git show HEAD:.env", "run --config=secrets.yaml",
        "grep -q '^KEY=a' .env", "cat .ENV",
    ],
    ("full-auto", "deny path-policy:readOnlyPaths"): ["echo >> /etc/hosts", "tee ~/.gitconfig"],
    ("full-auto", "deny path-policy:noWritePaths"): ["touch .claude/a"],
    ("full-auto", "deny path-policy:noDeletePaths"): [
        "rm README.md", "git mv LICENSE a", "mv .git a", "(cd src && ls) && rm README.md",
    ],
    ("auto-edit", "allow"): [
        "pytest -q tests/a.py::b", "python3 -m pytest -k 'a or b'", ".venv/bin/pytest", "ls 'a b'",
        "cmake -S . -B build -DX=/opt/x && cmake --build build -j4", "cd build && cmake .. && make",
        "ctest --test-dir build 2>&1 | tail -20", "make -j$(nproc) test", "ninja -C build",
        "meson setup b; meson test -C b", "fpm test", "cargo test", "go test ./...", "npm run lint",
        "OMP_NUM_THREADS=4 timeout 60 ctest", "git status || git log", "sh -c 'make check'",
        "module load gcc && make", "ls >/dev/null",
    ],
    ("auto-edit", "ask autonomy:execute"): [
        "ls; touch f", "ls > f", "> f", "ls\ntouch f", "ls & touch f", "lsof", "./ls", "git push",
        "git diff --output=f", "pytest --basetemp=src", "pytest ../other", "make test install",
        "LD_PRELOAD=a pytest", "PATH=.; ls", "export PATH=.; ls", "env PATH=. ls", "./env ls",
        "go test -exec=f", "cmake -E rm a", "cmake -P a", "ctest -S a", "sort -o a b", "make $X",
        "rg --pre=a b", "git -c core.pager=a log", "timeout 5 ./sim ls", "bash a.sh",
    ],
    ("read-only", "deny autonomy:recognised"): ["ls", "squeue"],
    ("read-only", "deny autonomy:execute"): ["git stash drop"],
}  # fmt: skip


@pytest.mark.parametrize(("autonomy", "expected"), COMMANDS)
def test_a_command_is_judged_by_its_parts(rig, autonomy, expected):
    found = {c[:80]: verdict(rig, c, autonomy) for c in COMMANDS[autonomy, expected]}
    assert found == dict.fromkeys(found, expected.strip())


def test_globs_and_links_are_seen_through(rig):
    rig.put({"README.md": "", ".env": "", "a": ""})
    (rig.project / "notes").symlink_to(".env")
    (rig.project / "far").symlink_to("/opt/x")
    assert verdict(rig, "rm R*") == "deny path-policy:noDeletePaths"
    assert verdict(rig, "cat notes") == verdict(rig, "cat .e?v") == "deny secret_path_bash"
    assert verdict(rig, "echo > far") == "ask autonomy:system_modify"
    assert verdict(rig, "rm far") == verdict(rig, "rm 'R*'") == "allow"


@pytest.mark.parametrize(
    ("effect", "path", "expected"),
    [
        (Reads, "certs/a.p12", "deny path-policy:zeroAccessPaths"),
        (Reads, "~/.ssh/config", "deny path-policy:zeroAccessPaths"),
        (Reads, "../home/config/credentials.yaml", "deny path-policy:zeroAccessPaths"),
        (Reads, ".env/bin/activate", "allow"),
        (Reads, "/etc/hosts", "allow"),
        (Writes, "a/node_modules/b.js", "deny path-policy:readOnlyPaths"),
        (Writes, "../home/config/safety.yaml", "deny path-policy:readOnlyPaths"),
        (Writes, ".codex/a", "deny path-policy:noWritePaths"),
        (Writes, ".quire/safety.yaml", "ask autonomy:system_modify"),
        *((Writes, p, "allow") for p in ("README.md", ".github/a", "build/a", "src/target/a.c")),
        (Writes, ".quire/artifacts/PLAN.md", "allow"),
    ],
)
def test_the_default_path_policies(rig, effect, path, expected):
    assert verdict(rig, effect(str(resolve(rig.project, path)))) == expected


@pytest.mark.parametrize("project", ["/root/work", "/usr/local/src/work", "/home/a[1]/work"])
def test_a_project_is_writable_wherever_it_is(rig, project):
    rig.project, os.environ["HOME"] = Path(project), str(Path(project).parent)
    assert verdict(rig, Writes(f"{project}/build/a.o")) == "allow"
    assert verdict(rig, Writes(f"{project}/dist/a")) == "deny path-policy:readOnlyPaths"


def test_a_secret_folder_that_is_a_link_is_covered_where_it_leads(rig):
    (rig.root / "user").mkdir()
    (rig.root / "user/.ssh").symlink_to(rig.root / "elsewhere")
    assert judge(rig, Reads(f"{rig.root}/elsewhere/a")).verdict == "deny"


def test_a_projects_lists_add_to_the_defaults(rig):
    rules = "noDeletePaths: [out/final/]\nreadOnlyPaths: ['*.ref']\ndeny: [git push]"
    rig.put({".quire/safety.yaml": rules})
    assert (
        verdict(rig, "rm out/final/a")
        == verdict(rig, "mv out a")
        == "deny path-policy:noDeletePaths"
    )
    assert verdict(rig, "touch out/final/a") == "allow"
    assert "(**/*.ref, .quire/safety.yaml)" in judge(rig, "touch a/b.ref").reason
    assert verdict(rig, "git -C . push") == "deny deny:git push"
    assert verdict(rig, "cat .env") == "deny secret_path_bash"


def test_a_nearer_file_cannot_shadow_one_above(rig):
    rig.put(
        {"../.quire/safety.yaml": "zeroAccessPaths: [project/private]", ".quire/safety.yaml": ""}
    )
    assert verdict(rig, "cat private/a") == "deny secret_path_bash"


def test_turning_the_defaults_off_leaves_credentials_and_git_config_closed(rig):
    write_user_rules(rig, disableDefaultPathPolicy=True)
    assert verdict(rig, "cat .env") == "allow"
    assert verdict(rig, "cat .git/config") == verdict(rig, "cat credentials.yaml") != "allow"


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("noDeletePath: [a]", "Did you mean `noDeletePaths`?"),
        ("readOnlyPaths: b", "Expected `array`"),
        ("readOnlyPaths: [../a]", "Give a path inside the project"),
        ("commands: [{id: a, command: b, cwd: /tmp}]", "`cwd` has `/tmp`"),
        ("commands: [{id: a, command: b}]\ntasks: [{id: a, command: c}]", "have the id `a`"),
        ("commands: [{id: a, command: b | c}]", "shellOperators: allow"),
        ('commands: [{id: a, command: "b\u00a0c"}]', "no-break space"),
        ('deny: ["a \'b"]', "unclosed quote"),
    ],
)
def test_an_invalid_policy_stops_commands_but_not_edits(rig, content, told):
    rig.put({".quire/safety.yaml": content})
    decision = judge(rig, "ls")
    assert (decision.verdict, decision.rule) == ("deny", "project-policy-invalid")
    assert told in decision.reason
    assert told in rig.notices
    assert verdict(rig, Writes(f"{rig.project}/a")) == "allow"


@pytest.mark.parametrize(
    "content",
    [
        "zeroAccessPaths: [data/]\nreadOnlyPaths: 1\nbogus: 1",
        "zeroAccessPaths: [/opt/x, '', {a: b}, data]",
        "zeroAccessPaths: data",
        "zeroAccess: [data]",
    ],
)
def test_a_fault_leaves_each_sound_path_in_force(rig, content):
    rig.put({".quire/safety.yaml": content})
    assert verdict(rig, Reads(f"{rig.project}/data/a")) == "deny path-policy:zeroAccessPaths"
    assert verdict(rig, Reads(f"{rig.project}/a")) == "allow"


@pytest.mark.parametrize(
    ("content", "told"), [("deny: [a", "not valid YAML"), ("version: 2", "Upgrade Quire")]
)
def test_a_policy_that_cannot_be_read_stops_reads_and_writes_too(rig, content, told):
    rig.put({".quire/safety.yaml": content})
    for effect in ("ls", Reads("/opt/a"), Reads(f"{rig.project}/a"), Writes(f"{rig.project}/a")):
        decision = judge(rig, effect)
        assert (decision.verdict, decision.rule) == ("deny", "project-policy-invalid")
        assert told in decision.reason
    assert "no file is read or written" in rig.notices
    rules = SafetyRules(rig.project, Paths.from_environment(), SandboxSettings(), rig.events.append)
    assert rules.paths.is_hidden(rig.project / "a")


def test_your_own_paths_may_start_at_any_home_or_above_the_project(rig):
    write_user_rules(rig, zeroAccessPaths=["~root/data", "~//mine", "../beside"])
    theirs, home = Path(pwd.getpwnam("root").pw_dir).resolve(), Path.home().resolve()
    for path in (theirs / "data/a", home / "mine/a", rig.project.parent / "beside/a"):
        assert verdict(rig, Reads(str(path))) == "deny path-policy:zeroAccessPaths"
    assert verdict(rig, Reads(f"{home}/oot/data/a")) == "allow"


def test_what_the_matrix_asks_about_shares_one_sentence(rig):
    assert judge(rig, "git stash drop; ./a; ./a", "auto-edit").reasons == (
        "it deletes a stash",
        "running `git stash`, running `./a` needs approval at autonomy auto-edit",
    )
    assert judge(rig, "git stash drop", "read-only").reasons == (
        "running a command is not allowed at autonomy read-only",
    )


def test_approval_to_write_a_file_outside_takes_no_other_line_out_of_the_sandbox(rig):
    grants = judge(rig, Writes("/opt/notes")).grants + judge(rig, "echo > /opt/notes").grants
    assert judge(rig, "echo > /opt/notes", grants=frozenset(grants)).verdict == "allow"
    assert judge(rig, "./a; echo > /opt/notes", grants=frozenset(grants)).verdict == "ask"


def test_a_policy_as_people_save_it(rig):
    rig.put({".quire/safety.yaml": b"\xef\xbb\xbf\r\nNoDeletePaths:\r\n\r\n- ./Results/ \r\nask:"})
    assert verdict(rig, "rm results/a") == "deny path-policy:noDeletePaths"


def test_the_first_denial_in_the_order_of_evaluation_is_final(rig):
    rig.put({".quire/safety.yaml": "typo: 1"})
    roots = [rig.project / "src"]
    assert verdict(rig, "cat .env; rm -r a", write_roots=roots) == "deny write-root"
    assert verdict(rig, "cat .env; rm -r a") == "deny damage-control:rm-recursive-or-force"
    assert verdict(rig, "cat .env") == "deny project-policy-invalid"
    rig.put({".quire/safety.yaml": ""})
    assert verdict(rig, "sbatch a; cat .env") == "deny secret_path_bash"
    assert judge(rig, "git reset --hard").action == "git_destructive"


def test_only_a_request_that_sends_something_is_more_than_a_read(rig):
    assert verdict(rig, Fetches("u"), "read-only") == "allow"
    assert verdict(rig, Fetches("u", sends=True), "auto-edit") == "ask autonomy:execute"


@pytest.mark.parametrize(
    ("command", "offered", "covered", "not_covered"),
    [
        ("git commit -m a | tail", ["git commit"], "git commit --amend && ls", "git push"),
        ("touch a; tee b", ["touch", "tee"], "tee c && touch d", "touch a; rm b"),
        ("python3 -m a b", ["python3 -m a"], "python3 -m a c", "python3 -m b"),
        ("python3 -c 'a'", ["python3 -c a"], "python3 -c a", "python3 -c b"),
        ("git add a", ["git add"], "git add b", "git add $(./a)"),
        ("sbatch a", ["sbatch", "sbatch"], "cd b && sbatch c", "sbatch a; ./b"),
        ("srun -n 2 ./a", ["srun", "srun"], "srun ./b", "LD_PRELOAD=a srun ./a"),
    ],
)
def test_an_approval_covers_its_prefix_and_no_more(rig, command, offered, covered, not_covered):
    grants = judge(rig, command, "auto-edit").grants
    assert [grant.subject for grant in grants] == offered
    assert verdict(rig, covered, "auto-edit", grants=frozenset(grants)) == "allow granted"
    assert judge(rig, not_covered, "auto-edit", grants=frozenset(grants)).verdict == "ask"


def test_no_approval_lifts_a_denial_a_confirmation_or_the_sandbox(rig):
    grants = frozenset({Grant("command", "git"), Grant("line", "git reset --hard")})
    assert judge(rig, "git reset --hard", grants=grants).verdict == "deny"
    assert judge(rig, "git stash drop", grants=grants).verdict == "ask"
    assert judge(rig, "git add a", "read-only", grants=grants).verdict == "deny"
    leaving = Runs("git push", str(rig.project), unsandboxed=True)
    assert verdict(rig, leaving, grants=grants) == "ask unsandboxed"


def test_only_a_lone_query_leaves_the_sandbox_unasked(rig):
    lone = ["squeue -u $USER", "sinfo", "sacct -j 1 2>&1", "scontrol -o show job 1"]
    others = [
        "squeue | cat",
        "squeue; ls",
        "squeue > a",
        "./squeue",
        "A=b squeue",
        "squeue $(ls)",
        "scontrol update a",
    ]
    assert {(d.verdict, d.unsandboxed) for d in (judge(rig, c, "auto-edit") for c in lone)} == {
        ("allow", True)
    }
    assert not any(judge(rig, command).unsandboxed for command in others)


def test_a_users_rule_lets_the_real_scheduler_run_but_not_one_in_the_project(rig):
    write_user_rules(rig, allow=["sbatch"])
    decision = judge(rig, "sbatch a")
    assert (decision.verdict, decision.unsandboxed) == ("allow", True)
    rig.put({"bin/sbatch": "", "bin/squeue": ""})
    for program in (rig.project / "bin").iterdir():
        program.chmod(0o755)
    os.environ["PATH"] = f"{rig.project}/bin:{os.environ['PATH']}"
    assert judge(rig, "sbatch a").verdict == "ask"
    assert not judge(rig, "squeue").unsandboxed


@given(st.lists(st.text(st.characters(min_codepoint=9, codec="utf-8"), max_size=8), max_size=5))
def test_quoted_words_come_back_as_they_were(words):
    (invocation,) = parse_command_line(shlex.join(["echo", *words])).invocations
    assert [word.value for word in invocation.part.words] == ["echo", *words]


PIECES = [
    *"|&;<>(){}'\"$`\n\\~*[=",
    " ",
    "sh -c ",
    "cd ",
    "rm ",
    "env ",
    "<<E\n",
    "<<<",
    "git ",
    "a",
    "srun ",
]


def test_any_command_gets_a_decision(rig):
    @given(st.lists(st.sampled_from(PIECES)))
    def check(pieces):
        assert judge(rig, "".join(pieces), "read-only").verdict == "deny"

    check()


def test_only_a_trusted_file_can_turn_damage_control_into_questions(rig):
    lines = "rm -rf build", "git reset --hard", ":(){ :|:& };:"
    rig.put({".quire/safety.yaml": "damageControl: ask"})
    assert [judge(rig, line).verdict for line in lines] == ["deny"] * 3
    write_user_rules(rig, damageControl="Ask")
    assert [judge(rig, line).verdict for line in lines] == ["ask", "ask", "deny"]
