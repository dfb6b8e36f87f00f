"""The tutorial in docs/getting-started.md, followed from its own text against a scripted server.

Every `console` block is typed into a shell, and the `text` blocks are looked for on the screen of
the interactive terminal. The `python` blocks are saved as the project's files. The `sh` blocks,
which install Quire and start llama.cpp, are not run.
"""

import re
import shlex
from pathlib import Path

import pytest
from support.folders import ROOT
from support.rig import need
from support.server import Server, calls, says
from support.tmux import Tmux

pytestmark = pytest.mark.system

PAGE = (ROOT / "docs/getting-started.md").read_text()
SHOWN_ADDRESS = "127.0.0.1:8080"
SHOWN_HOME = "/home/you"

VARYING = re.compile(
    r"(?<=session )[a-z0-9]{8}$|(?<=receipt )\w{12}$|(?<=did turn )\w+"  # ids
    r"|(?<=Committed )\w+|(?<=sha256:)\w+"  # hashes that cover a time
    r"|\b\d+(\.\d+)? ?m?s\b",  # durations
    re.MULTILINE,
)


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", PAGE)


def commands():
    """Return each command of the `console` blocks, with the output shown under it."""
    typed = re.split(r"(?m)^\$ ", "".join(blocks("console")))[1:]
    return [each.split("\n", 1) for each in typed]


def comparable(text):
    """Mask ids and times, and drop the blanks at the end of each line."""
    return VARYING.sub("#", "\n".join(line.rstrip() for line in text.strip().splitlines()))


def visible(output):
    """Return what stays on a terminal: no colours, and no progress line that was overwritten."""
    lines = [line.rpartition("\r")[2] for line in output.split("\r\n")]
    return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", "\n".join(lines))


def start_model_server(rig):
    fix = {"oldText": "half_life * math", "newText": "half_life / math"}
    server = Server(
        calls("read", path="decay.py"),
        calls("edit", path="decay.py", edits=[fix]),
        says("mean_life multiplied by ln 2 where it should divide. I corrected it."),
        calls("bash", command="python3 -c 'import decay; print(decay.mean_life(5730))'"),
        says("About 8,267 years."),
    )
    server.pages["/v1/models"] = {"data": [{"id": "qwen3-coder", "owned_by": "llamacpp"}]}
    server.pages["/props"] = {"default_generation_settings": {"n_ctx": 32_768}}
    rig.servers.append(server)
    return server


def run_in_shell(rig, command):
    """Run a command line in the reader's current folder, and return what a terminal would show."""
    # The rig appends the command that starts Quire, which the script gets as its arguments.
    script = f'entry=("$@"); quire() {{ "${{entry[@]}}" "$@"; }}; {command} || echo "failed: $?"'
    rig.launcher = ("bash", "-c", script, "bash")
    return visible(rig.at_terminal())


def approve_in_terminal(rig, command):
    """Ask the page's question, and allow the call once. A line of `...` stands for any lines."""
    asking, answering = blocks("text")
    terminal = Tmux(rig, *shlex.split(command)[1:])

    def expect(shown):
        pieces = re.split(r"\n *\.\.\.\n", comparable(shown))
        pattern = re.compile(".*".join(map(re.escape, pieces)), re.DOTALL)
        terminal.until(lambda screen: pattern.search(comparable(screen)), f"No {shown!r}")

    expect("✓ bash python3 -m unittest")  # which Quire ran itself, in the resumed turn
    terminal.send(asking.splitlines()[0].removeprefix("❯ "))
    expect(asking)
    terminal.press("Enter")
    expect(answering)
    terminal.send("/quit")
    terminal.expect("exit 0")


def test_the_tutorial_prints_what_its_page_shows(rig, monkeypatch):
    need("git", "tmux")
    server = start_model_server(rig)
    home = Path.home()
    home.mkdir(exist_ok=True)
    (home / ".gitconfig").write_text("[user]\nname = Reader\nemail = reader@example.org\n")
    monkeypatch.setenv("QUIRE_CONFIG_DIR", str(home / ".config/quire"))

    for command, shown in commands():
        if command.startswith("cd ~/"):
            rig.project = home / command.removeprefix("cd ~/")
            rig.put(
                dict(
                    zip(re.findall(r"Save this.*? as `(.+?)`", PAGE), blocks("python"), strict=True)
                )
            )
        elif command.startswith("quire --continue"):
            approve_in_terminal(rig, command)
        else:
            printed = run_in_shell(rig, command.replace(SHOWN_ADDRESS, server.url))
            assert comparable(printed.replace(str(home), SHOWN_HOME)) == comparable(shown), command

    assert not server.script
    assert server.last.results[-1].startswith("8266.6")
    assert rig.git("status", "--short") == ""
    assert "half_life / math.log(2)" in rig.git("show", "HEAD:decay.py")
