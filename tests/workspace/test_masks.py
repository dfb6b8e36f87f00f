"""What commands and tools cannot see or change: the home, secret files, and crowds of files."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from support.rig import need
from support.undo import script_call

from quire.agent import masking
from quire.testing import call
from quire.workspace.sandbox.confinement import Sandbox
from quire.workspace.sandbox.landlock_exec import abi_version
from quire.workspace.secrets.content import holds_secret

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's sandboxes"),
]

SECRET = "made-up-Zr4Vt8Wc3Nb6Hs1"
KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{SECRET}\n-----END OPENSSH PRIVATE KEY-----\n"


@pytest.fixture(autouse=True)
def _bubblewrap():
    need("bwrap")


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


async def script(rig, text):
    """Run shell text from a file, where policy cannot see it and only the sandbox can act."""
    (rig.root / "script.sh").write_text(text)
    return await rig.bash(f"bash {rig.root}/script.sh")


async def readable(rig, folder, names):
    """Return the names that a command can read. Their content would be redacted."""
    loop = f"cd {folder}; for f in {' '.join(names)}; do grep -qs made-up $f && echo $f; done; :"
    return [word for word in (await script(rig, loop)).split() if word in names]


def set_rules(rig, **rules):
    rig.put({".quire/safety.yaml": json.dumps(rules)})


CLOSED = [
    ".bashrc", ".bash_history", ".vault-token", ".config/tool/auth", ".local/share/tool/db",
    ".cargo/credentials.toml", ".cache/huggingface/token", ".fly/config.yml", ".condarc",
    "dotfiles/zshrc", ".zshrc", ".claude/projects/log",
]  # fmt: skip
OPEN = [
    "notes", ".local/bin/tool", ".local/share/uv/python/a", ".cargo/bin/a", ".config/git/ignore",
    ".fly/bin/fly", ".fly/lib/a", ".myenv/pyvenv.cfg", ".claude/skills/a/SKILL.md", ".mambarc",
    ".wanted/a", ".dots/identity", ".lmod.d/default",
]  # fmt: skip


@pytest.mark.parametrize("place", ["apart", "crowded", "temporary", "project", "landlock"])
async def test_the_home_is_closed_but_for_toolchains(rig, outside, place):
    home = {"temporary": rig.root / "user", "project": rig.project}.get(place, outside)
    os.environ.update(HOME=str(home), PATH=f"{os.environ['PATH']}:{home}/.fly/bin")
    put(home, {name: "made-up\n" for name in (*CLOSED, *OPEN) if name != ".zshrc"})
    put(home, {".condarc": "channels: [https://me:made-up@example.invalid]"})
    put(home, {".gitconfig": "[include]\npath = ~/.dots/identity\n", ".dots/identity": "# made-up"})
    put(home, {f".tool{n}rc": "" for n in range(30 if place in ("crowded", "temporary") else 0)})
    put(home, {f"job{n}.out": "" for n in range(30 if place == "apart" else 0)})
    (home / ".zshrc").symlink_to("dotfiles/zshrc")
    if place == "landlock" and not abi_version():
        pytest.skip("this kernel has no Landlock")
    backend = "landlock" if place == "landlock" else "bubblewrap"
    rig.configure(sandbox={"backend": backend, "readable": ["~/.wanted"]})
    expected = OPEN
    if place == "project":  # whose own files are open, and whose git settings open nothing
        expected = ["dotfiles/zshrc", ".zshrc", *(n for n in OPEN if n != ".dots/identity")]
    assert await readable(rig, home, [*CLOSED, *OPEN]) == expected
    ended = await rig.play(*(call("read", path=f"{home}/{name}") for name in (*CLOSED, *OPEN)))
    names = zip((*CLOSED, *OPEN), ended, strict=True)
    assert [name for name, each in names if each.outcome == "ok"] == [
        name for name in expected if name != ".zshrc"
    ]


async def test_a_project_and_a_toolchain_behind_links_in_dot_folders_work(rig, outside):
    os.environ["HOME"], rig.project = str(home := outside / "home"), outside / "home/.work/a"
    put(outside, {"far/conda/bin/a": "made-up", "far/config/git/ignore": "made-up"})
    put(outside, {"far/config/tool/auth": "made-up", "home/.work/b/c": "made-up"})
    put(home, {".work/a/mine": "made-up", **{f".tool{n}rc": "" for n in range(30)}})
    (home / ".conda").symlink_to(outside / "far/conda")
    (home / ".config").symlink_to(outside / "far/config")
    wanted = [".conda/bin/a", ".work/a/mine"]
    names = [*wanted, ".config/git/ignore", ".config/tool/auth", ".work/b/c"]
    assert await readable(rig, home, names) == names[:3]
    assert await rig.bash("touch new && ls") == "mine\nnew"


async def test_a_link_in_the_project_opens_nothing(rig, outside):
    os.environ["HOME"], rig.project = str(outside), outside / "work"
    os.environ["PATH"] += f":{outside}/work/bin"
    put(outside, {".token": "made-up", "work/bin/a": ""})
    (outside / "work/bin/tool").symlink_to(outside / ".token")
    assert await readable(rig, outside, [".token"]) == []


async def test_other_projects_and_granted_folders_keep_their_secrets(rig, outside):
    os.environ["HOME"] = str(outside / "home")
    names = ["home/code/b/.env", "home/c/prod.env", "runs/a/.env", "home/.tool/a", "home/c/a.env"]
    put(outside, dict.fromkeys(names, f"DB_PASSWORD={SECRET}\n") | {names[-1]: "NAME=made-up"})
    rig.configure(sandbox={"writable": [f"{outside}/runs", "~/.tool"]})
    assert await readable(rig, outside, names) == names[3:]


async def test_quires_folders_are_closed_but_for_this_sessions_long_results(rig):
    put(rig.home / "state", {"blobs/0123456789abcdef.txt": "other-project-text", "a": "other-p"})

    def search(request):
        path = re.search(r"full: (\S+\.txt)", request.messages[-1].text)[1]
        rig.put({"s.sh": f"grep -rh other-p {rig.home}; grep -x 4711 {path}"})
        return call("bash", command="bash s.sh") + call("grep", pattern="^4711$", path=path)

    everywhere = call("grep", pattern="other-project", path=str(rig.home))
    _, *ended, last = await rig.play(call("bash", command="seq 20000"), search, everywhere)
    assert [each.message.text.split()[-1] for each in ended] == ["4711", "4711"]
    assert not any("other-project-text" in each.message.text for each in (*ended, last))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("impact.key", "*KEYWORD\n*CONTROL_TERMINATION\n0.05\n", False),
        ("run.key", "1\n", False),
        ("master.key", "0123456789abcdef0123456789abcdef", True),
        ("der.key", "0\x02\x01\x00", True),
        ("a.pem", "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n", False),
        ("a.pem", KEY, True),
        ("build.env", "export CC=gcc\nPREFIX=/opt/a\nSSH_KEY=~/.ssh/id\nA_TOKEN=$B\n", False),
        ("spack.env", "export PATH=/opt/gcc-k3j4h5g6f7d8s9a0q1w2e3r4t5y6u7i8/bin:$PATH\n", False),
        (".envrc", "layout python\nexport TOKENIZERS_PARALLELISM=false\nMAX_TOKENS=4096\n", False),
        ("weak.env", "DB_PASSWORD=hunter\n", True),
        ("prod.env", f"DB_PASSWORD={SECRET}\n", True),
        (".envrc", f"export URL=postgres://me:{SECRET}@db.invalid/x\n", True),
    ],
)
def test_a_secret_is_known_by_its_content(tmp_path, name, text, expected):
    put(tmp_path, {name: text})
    assert holds_secret(str(tmp_path / name)) == expected


async def test_a_file_is_hidden_once_a_secret_is_put_in_it(rig):
    rig.commit({"id_rsa": KEY, "impact.key": "*TITLE made-up\n", "build.env": "A=/made-up\n"})
    names = ["id_rsa", "impact.key", "build.env"]
    assert await readable(rig, rig.project, names) == names[1:]
    rig.put({"build.env": f"API_TOKEN={SECRET}\n"})
    assert await readable(rig, rig.project, names) == ["impact.key"]


@pytest.mark.parametrize("name", [".env", "sub dir/a[1].private", "data/deep/a.csv", "many/0"])
@pytest.mark.parametrize("is_changed", [False, True])
async def test_git_works_beside_a_tracked_hidden_file(rig, name, is_changed):
    set_rules(rig, zeroAccessPaths=["*.private", "data/", "many/"])
    rig.put({f"many/{n}": "" for n in range(60 if name == "many/0" else 0)})
    rig.commit({".gitignore": ".quire\n"})
    rig.git("add", "-A")
    rig.commit({name: "old-content-of-it\n", "a": "1\n"})
    content = "new-content-of-it, longer\n" if is_changed else "old-content-of-it\n"
    rig.put({name: content, "a": "2\n", "new/.env": SECRET, "junk": ""})
    stash = "" if name == "many/0" else "git stash -qu && git stash pop -q &&"
    output = await script(
        rig,
        f"cat '{name}'; git diff && git status --short && {stash} git clean -fdq && touch b && "
        "git add -A && env -i git add -A && git commit -qam Second && git log -p && echo finished",
    )
    assert "finished" in output, output
    assert "content-of-it" not in output or name == "many/0"
    assert rig.git("show", "--name-only", "--format=").split() == ["a", "b"]
    assert rig.git("show", f":{name}") == "old-content-of-it\n"
    assert (rig.text(name), rig.text("new/.env")) == (content, SECRET)
    assert bool(rig.git("diff", "--name-only")) == is_changed
    assert "quire" not in rig.text(".git/config") + rig.text(".git/info/exclude")


@pytest.mark.parametrize("folders", [1, 100])
@pytest.mark.parametrize("key", ["readOnlyPaths", "zeroAccessPaths"])
async def test_a_rule_holds_for_more_files_than_can_be_mounted(rig, key, folders):
    set_rules(rig, **{key: ["*.nc"]})
    rig.commit({"d0/notes": "plain\n"})
    rig.put({f"d{n % folders}/{n}.nc": "made-up\n" for n in range(1_200)})
    attempts = ["echo x > d0/0.nc", "echo x >> d0/0.nc", "rm -f d0/0.nc", "mv d0/0.nc a"]
    attempts += ["ln d0/0.nc b", "mv d0 c", "touch e; mv e d0/0.nc", "chmod 0 d0/0.nc"]
    lines = [f"({each}) 2> /dev/null && echo went through" for each in attempts]
    last = "mkdir -p d0 && echo more >> d0/notes && git add -A && cat d0/notes"
    assert (await script(rig, "\n".join([*lines, last]))).startswith("plain\nmore")
    assert rig.text("d0/0.nc") == "made-up\n"
    assert f"may not delete {rig.project}/d0/0.nc: {key}" in await script(rig, "rm d0/0.nc")
    (rig.project / "link").symlink_to("d0/0.nc")
    names = ["d0/0.nc", "link"]
    assert await readable(rig, rig.project, names) == (names if key == "readOnlyPaths" else [])


@pytest.mark.parametrize("place", ["node_modules", "old/CMakeFiles/cfg", ".git/cfg"])
async def test_a_secret_cannot_be_moved_to_where_nobody_looks_for_it(rig, place):
    rig.commit({"old/CMakeFiles/notes": "", "vendor/node_modules/x/.env": "made-up"})
    rig.put({"cfg/inner/.env": SECRET})
    assert "may not move" in await script(rig, f"mv cfg settings && mv settings {place}")
    assert await readable(rig, rig.project, ["settings/inner/.env"]) == []
    assert rig.text("settings/inner/.env") == SECRET
    await script(rig, f"echo own > vendor/.env && mv vendor {place}")
    assert rig.text(f"{place}/.env") == "own\n"


async def test_a_secret_cannot_be_moved_into_a_readable_folder(rig):
    rig.configure(sandbox={"readable": [f"{rig.project}/fixtures"]})
    rig.put({"cfg/.env": SECRET, "fixtures/notes": ""})
    assert "may not move" in await script(rig, "mv cfg fixtures")
    assert rig.text("cfg/.env") == SECRET


async def test_what_commands_can_read_may_be_moved_among_packages(rig):
    rig.commit({"lib/.npmrc": "committed\n"})
    rig.put({"node_modules/a/.env": "installed\n"})
    unpack = "mkdir b && echo unpacked > b/.env && touch -d 2000-01-01 b/.env"
    back = f"mv aside node_modules && {unpack} && mv b lib node_modules"
    commands = ("mv node_modules aside", back, "cat node_modules/*/.[a-z]*")
    *_, shown = await rig.play(*(script_call(rig, each) for each in commands))
    assert shown.message.text.split() == ["installed", "unpacked", "committed"]


async def test_a_secret_below_the_folders_that_are_searched_is_hidden_too(rig):
    rig.commit({"a/b/test.pem": KEY, "a/b/notes": "made-up", ".gitignore": ".env\nown.pem\n"})
    rig.commit({"a/t/.env.production": "TOKEN="})
    hidden = {"a/b/.env": SECRET, "a/b/c/own.pem": KEY}
    hidden |= {"a/t/.env.production": f"TOKEN={SECRET}", "a/t/new.pem": KEY}
    rig.put(hidden | {"a/b/.env.example": "made-up", "a/b/node_modules/x/.env": "made-up"})
    for n in range(masking.MAX_FOLDERS):
        (rig.project / str(n)).mkdir()
    shown = ["a/b/test.pem", "a/b/notes", "a/b/.env.example", "a/b/node_modules/x/.env"]
    assert await readable(rig, rig.project, [*hidden, *shown]) == shown
    attempts = ["mv a/b/.env x", "ln a/b/.env x", "mv a/b x", "rm a/b/.env", "mv a/t x"]
    lines = [f"{each} 2> /dev/null && echo went through" for each in attempts]
    own = "mkdir a/b/d && echo own > a/b/d/.env && cat a/b/d/.env"
    assert (await script(rig, "\n".join([*lines, own]))).split("\n[sandbox]")[0] == "own"
    staged = await script(rig, "git add -A a/t a/b/.env.example && git diff --cached --name-only")
    assert staged.split() == ["a/b/.env.example"]
    rig.put({"a/u/.env.local": SECRET})
    assert "may not move" in await script(rig, "mv a/u node_modules")
    adding = "git add -A a/v && git ls-files a/v && echo done"
    _, refused, repeated = await rig.play(
        *(call("bash", command=each) for each in ("mv a/u a/v", adding, adding))
    )
    assert "may not read" in refused.message.text
    assert repeated.message.text == "done"


async def test_without_interception_a_crowd_is_covered_by_its_folders(rig, monkeypatch):
    async def fault(_):
        return "it is off"

    monkeypatch.setattr(Sandbox, "interception_fault", fault)
    monkeypatch.setattr(masking, "MAX_FALLBACK_MOUNTS", 5)
    set_rules(rig, zeroAccessPaths=["*.nc"])
    rig.put({f"data/{n}/a.nc": "made-up" for n in range(9)} | {"a": "made-up"})
    assert await readable(rig, rig.project, ["a", "data/0/a.nc"]) == ["a"]
    assert "the rule covers their whole folders" in rig.notices
    rig.put({f"{n}.nc": "" for n in range(9)})
    assert "Move them into a folder" in await rig.bash("true")


async def test_the_users_no_delete_paths_hold_for_scripts_and_the_built_in_ones_do_not(rig):
    set_rules(rig, noDeletePaths=["out/final"])
    rig.put({"out/final/a": "1", ".venv/lib/a": "", "README.md": ""})
    await script(rig, "echo 2 > out/final/a; mv out o; rm -rf out .venv README.md")
    assert sorted(os.listdir(rig.project)) == [".quire", "out"]
    assert rig.text("out/final/a") == "2\n"


async def test_each_project_has_a_cache_of_its_own(rig, outside):
    os.environ.update(HOME=str(outside), XDG_CACHE_HOME=f"{outside}/.cache")
    os.environ["QUIRE_CACHE_DIR"] = f"{outside}/.cache/quire"
    put(outside, {".cache/weights/a": "", "second/a": ""})
    await script(rig, "mkdir ~/.cache/one $XDG_CACHE_HOME/two $PIP_CACHE_DIR")
    assert (await script(rig, "ls ~/.cache")).split() == ["one", "pip", "quire", "two"]
    assert sorted(os.listdir(outside / ".cache")) == ["quire", "weights"]
    rig.project = outside / "second"
    rig.configure(sandbox={"readable": ["~/.cache/weights"]})
    assert (await script(rig, "ls $XDG_CACHE_HOME")).split() == ["quire", "weights"]


async def test_shared_memory_works_and_is_not_the_machines(rig):
    code = "from multiprocessing import Pool, shared_memory as s; m = s.SharedMemory(None, True, 9)"
    code += "; print(sum(Pool(2).map(abs, [-40, 2]))); m.unlink()"
    name = f"/dev/shm/{rig.root.name}"
    assert await script(rig, f"touch {name} && {sys.executable} -c '{code}'") == "42"
    assert not Path(name).exists()
