"""Quire in a real tmux, on a server of its own."""

import os
import re
import select
import shlex
import subprocess
import sys

from support.folders import TESTS
from support.rig import need, wait_for

_ALONE = ("unshare", "-rn", "env", f"PYTHONPATH={TESTS}", sys.executable, "-m", "support.alone")


class Tmux:
    """The pane outlives Quire, and then shows its exit status and the terminal's modes."""

    def __init__(self, rig, *arguments, columns=100, rows=40, ready="/help for", alone=False):
        need("tmux", *("unshare", "ip") * alone)
        self._rig, self._socket = rig, rig.root / f"tmux{len(rig.servers)}"
        rig.servers.append(self)
        quire = shlex.join([*_ALONE * alone, sys.executable, "-m", "quire", *arguments])
        report = 'echo "exit $? $([ $before = $(stty -g) ] && echo restored)"'
        script = f"before=$(stty -g); {quire}; {report}; exec cat"
        settings = ("start-server", ";", "set", "-g", "history-limit", "20000", ";")
        self.tmux(*settings, "new-session", "-d", "-x", columns, "-y", rows, "sh", "-c", script)
        self.expect(ready)

    def tmux(self, *arguments, text=None):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self._socket, *map(str, arguments)]
        pipes = {"capture_output": True, "encoding": "utf-8", "input": text}
        return subprocess.run(command, cwd=self._rig.project, **pipes).stdout

    def screen(self, *options):
        """Return the scrollback and the screen, between frames: in one the cursor is hidden."""

        def capture():
            cursor = ("display-message", "-p", "cursor #{cursor_flag}")
            both = self.tmux(*cursor, ";", "capture-pane", "-p", "-S", "-", *options)
            return re.fullmatch(r"cursor 1\n(.*)", both, re.DOTALL)

        return wait_for(capture)[1].rstrip()

    def record(self):
        """Return a function that gives all the bytes that Quire has sent from now on."""
        (raw := self._rig.root / "raw").touch()
        self.tmux("pipe-pane", f"cat > {raw}")
        return raw.read_bytes

    def fact(self, name):
        return self.tmux("display-message", "-p", f"#{{{name}}}").strip()

    def until(self, holds, failure):
        """Wait for a screen of which something holds, and return that one."""
        try:
            return wait_for(lambda: holds(screen := self.screen()) and screen)
        except AssertionError:
            last = self.tmux("capture-pane", "-p", "-S", "-").rstrip()
            raise AssertionError(f"{failure}:\n{last[-5000:]}") from None

    def expect(self, text, count=1):
        """Wait for text, however it is wrapped."""
        return self.until(
            lambda screen: " ".join(screen.split()).count(" ".join(text.split())) >= count,
            f"{text!r} is not on the screen",
        )

    def expect_gone(self, text):
        self.until(lambda screen: text not in screen, f"{text!r} is still on the screen")

    def press(self, *keys):
        for key in keys:
            self._feed("send-keys", key)

    def type(self, text):
        self._feed("send-keys", "-l", "--", text)
        self.expect(text)

    def send(self, line, key="Enter"):
        self.type(line)
        self.press(key)

    def paste(self, text, *options):
        self.tmux("load-buffer", "-", text=text)
        self._feed("paste-buffer", *options)

    def resize(self, columns):
        """tmux wraps its lines anew at once, but is slow to tell the program."""
        self.tmux("resize-window", "-x", columns)
        wait_for(lambda: self._ask_tty(os.get_terminal_size).columns == columns)

    def close(self):
        self.tmux("kill-server")

    def _feed(self, *command):
        """Wait until the keys are read, or else the next ones could pass for a paste."""
        self.tmux(*command)
        wait_for(lambda: not self._ask_tty(lambda tty: select.select([tty], [], [], 0)[0]))

    def _ask_tty(self, question):
        tty = os.open(self.fact("pane_tty"), os.O_RDONLY | os.O_NOCTTY)
        try:
            return question(tty)
        finally:
            os.close(tty)
