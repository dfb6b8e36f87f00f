"""Tab completion, in a real shell."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support.rig import need
from support.server import says

DRIVER = """
eval "$(quire completion bash)"
COMP_WORDS=(quire "$@") COMP_CWORD=$#
$(complete -p quire | sed 's/.*-F \\([^ ]*\\).*/\\1/') quire
echo "${COMPREPLY[@]}"
"""


@pytest.fixture
def shell(rig):
    """Run a shell that has `quire` on its path, and return the words that it prints."""
    command = rig.root / "bin/quire"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {sys.executable} -m quire "$@"\n')
    command.chmod(0o755)
    os.environ["PATH"] = f"{command.parent}:{os.environ['PATH']}"

    def run(*words):
        need(words[0])
        done = subprocess.run(words, cwd=rig.project, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run


@pytest.fixture
def tab(shell):
    return lambda line: shell("bash", "--norc", "-c", DRIVER, "bash", *line.split(" "))


def test_bash_completes_commands_options_and_choices(tab):
    assert tab("un") == ["undo", "uninstall"]
    assert tab("usage ") == ["report"]
    assert tab("--tar") == ["--target"]
    assert tab("upgrade --channel ") == ["latest", "beta", "dev"]


@pytest.mark.system
def test_bash_completes_targets_and_sessions(rig, tab):
    assert tab("run --session ") == []
    rig.serve(says("Done."))
    rig.quire("run", "Go.")
    session = rig.ledger.parent.name
    assert tab("run --target ")[0] == "lab"
    assert tab("--target emb") == ["embedded"]
    assert tab("run --session ") == tab(f"--resume {session[:2]}") == [session]


def test_broken_settings_do_not_disturb_the_line(rig, tab):
    rig.settings_file.write_text("targets: [")
    assert tab("run --target emb") == ["embedded"]
    assert not (rig.home / "state").exists()


@pytest.mark.system
@pytest.mark.parametrize("line", ["", "run --target ", "run --session "])
def test_completing_loads_nothing_heavy(rig, line):
    asking = {
        "_QUIRE_COMPLETE": "bash_complete",
        "COMP_WORDS": f"quire {line}",
        "COMP_CWORD": str(line.count(" ") + 1),
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    lines = rig.quire(env=os.environ | asking).stderr.splitlines()
    loaded = {each.split("|")[-1].strip() for each in lines}
    assert "click.shell_completion" in loaded
    heavy = {"quire.agent", "quire.chat", "quire.session", "httpx2", "rich", "tree_sitter"}
    assert [name for name in heavy if not find_spec(name)] == []
    assert not loaded & heavy


@pytest.mark.system
@pytest.mark.parametrize("name", ["zsh", "fish"])
def test_the_other_shells_get_their_own_script(rig, name):
    assert f"_QUIRE_COMPLETE={name}_complete" in rig.quire("completion", name).stdout


@pytest.mark.system
def test_an_unknown_shell_is_refused(rig):
    assert "'bash', 'zsh', 'fish'" in rig.quire("completion", "tcsh", expect=2).stderr
