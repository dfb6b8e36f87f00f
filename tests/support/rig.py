"""A scratch project and a scratch Quire home, driven through the API or the command."""

import base64
import json
import os
import pty
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from resource import RLIMIT_FSIZE, setrlimit

import psutil

from quire import Answer, events, open_session
from quire.core.messages import AssistantMessage, ToolMessage
from quire.testing import ScriptedModel, call, say
from support.programs import need
from support.server import Server

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
CAUTIOUS = {"network": True}
"""Settings of the sandbox under which a command is judged by its look."""
PATIENCE = 180
"""Seconds to wait for what must come. A busy disk can hold up one write for over a minute."""


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def answering(session, **answer):
    def listener(event):
        if isinstance(event, events.ApprovalRequested):
            session.send(Answer(event.id, **answer))

    session.subscribe(listener)


def _reply_to_late_job(request):
    """A job that ends during the last reply brings one more request. Nothing else should."""
    assert request.messages[-1].text.startswith("[quire] Job "), request.messages[-1].text
    return say("Done.")


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes():
    """One that ends while it is read has an empty name, command line or folder."""
    return list(psutil.process_iter(["name", "cmdline", "cwd"], ad_value=""))


def assert_paired(messages):
    owed = []
    for message in messages:
        if isinstance(message, ToolMessage):
            assert owed.pop(0) == message.tool_call_id
        else:
            assert not owed
            owed = [c.id for c in message.calls] if isinstance(message, AssistantMessage) else []
    assert not owed


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def predicate_in(path):
    return json.loads(base64.b64decode(json.loads(path.read_text())["payload"]))["predicate"]


def forge(path, old, new):
    """Change words in a receipt's statement, and keep its signature."""
    envelope = json.loads(path.read_text())
    statement = base64.b64decode(envelope["payload"])
    assert old in statement
    envelope["payload"] = base64.b64encode(statement.replace(old, new)).decode()
    path.write_text(json.dumps(envelope))


class Rig:
    entry = f"{sys.executable} -m quire worker"

    def __init__(self, root):
        self.root, self.project, self.home = root, root / "project", root / "home"
        self.settings_file = self.home / "config/settings.yaml"
        self.project.mkdir()
        self.settings_file.parent.mkdir(parents=True)
        self.servers, self.events = [], []
        self.address, self.launcher = "127.0.0.1", ()

    def put(self, files):
        for name, content in files.items():
            path = self.project / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def bytes(self, name):
        return (self.project / name).read_bytes()

    def text(self, name):
        return self.bytes(name).decode()

    def written(self, name):
        """Wait until another process has written a line to this file, and return it."""
        path = self.project / name
        return wait_for(lambda: path.exists() and path.read_text().strip())

    def git(self, *args):
        need("git")
        who = ("-c", "user.name=Test", "-c", "user.email=test@example.org")
        pipes = {"check": True, "capture_output": True, "text": True}
        return subprocess.run(["git", *who, *args], cwd=self.project, **pipes).stdout

    def commit(self, files):
        if not (self.project / ".git").exists():
            self.git("init", "-b", "main")
            self.git("config", "user.name", "Test")
            self.git("config", "user.email", "test@example.org")
        self.put(files)
        self.git("add", "-f", "--", *files)
        self.git("commit", "-m", "Set up")

    def processes(self):
        """List those that run in the project, which a sandbox numbers differently."""
        return [p for p in processes() if Path(p.info["cwd"]).is_relative_to(self.project)]

    def sleepers(self):
        return [p for p in self.processes() if p.info["name"] == "sleep"]

    def configure(self, **settings):
        self.settings_file.write_text(json.dumps(settings))

    def serve(self, *script, target=None, tls=None, **settings):
        """Start a server and make it the only target."""
        server = Server(*script, tls=tls, address=self.address)
        self.servers.append(server)
        lab = {"id": "lab", "runtime": "openai-compat", "url": server.url, "defaultModel": "m"}
        self.configure(
            **{"targets": [lab | (target or {})], "retry": {"baseDelayMs": 1}} | settings
        )
        return server

    @property
    def ledger(self):
        (path,) = self.home.glob("state/sessions/*/*/current.jsonl")
        return path

    def entries(self, kind):
        return [e for e in json_lines(self.ledger.read_text()) if e["kind"] == kind]

    @property
    def receipts(self):
        """The predicate of each run's receipt, oldest first."""
        found = map(predicate_in, self.home.glob("state/receipts/*.json"))
        return sorted(found, key=lambda receipt: receipt["startedAt"])

    def receipt_file(self, run):
        return self.home / f"state/receipts/{run}.json"

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def notices(self):
        return "\n".join(notice.text for notice in self.seen(events.Notice))

    def open(self, model=None, **options):
        options = {"autonomy": "full-auto", "on_event": self.events.append} | options
        return open_session(self.project, model=model, **options)

    async def run(self, model=None, text="Do the task.", **options):
        async with self.open(model, **options) as session:
            return await session.run(text)

    async def play(self, *replies, window=1_000_000, vision=False, **options):
        """Run scripted calls in one turn and return how each ended."""
        before = len(self.seen(events.ToolEnded))
        ending = say("Done."), *[_reply_to_late_job] * 3
        model = ScriptedModel(*replies, *ending, window=window, vision=vision)
        outcome = await self.run(model, **options)
        assert outcome.status == "completed", outcome.reason
        return self.seen(events.ToolEnded)[before:]

    async def use(self, tool, /, **arguments):
        """Make one call and return what the model is told."""
        (ended,) = await self.play(call(tool, **arguments))
        assert "traceback" not in ended.details, ended.details["traceback"]
        return ended.message.text

    async def bash(self, command, **arguments):
        return await self.use("bash", command=command, **arguments)

    def start(self, *args, launcher=(), largest_file=None, **options):
        if largest_file:  # Python would save bytecode cut short, for every later test to load
            options["env"] = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
            options["preexec_fn"] = lambda: setrlimit(RLIMIT_FSIZE, (largest_file, largest_file))
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*self.launcher, *launcher, sys.executable, "-m", "quire", *map(str, args)]
        return subprocess.Popen(command, **{"cwd": self.project, "text": True} | pipes | options)

    def quire(self, *args, expect=0, piped=None, **options):
        if piped is not None:
            options["stdin"] = subprocess.PIPE
        with self.start(*args, **options) as process:
            try:
                out, err = process.communicate(piped, timeout=300)
            finally:
                process.kill()
        assert "Traceback" not in err, err
        assert process.returncode == expect, err
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def at_terminal(self, *args):
        """Run with all three streams on a pseudo-terminal, and return what was written to it."""
        ours, theirs = pty.openpty()
        with self.start(*args, stdin=theirs, stdout=theirs, stderr=theirs):
            os.close(theirs)
            screen = b""
            with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
                while chunk := terminal.read(4096):
                    screen += chunk
        return screen.decode()


def clean_environment(root: Path):
    """Keep only what finds programs and reaches package and model hubs."""
    kept = ("PATH", "HF_", "PIP_", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "PYTEST_", "QUIRE_TEST_")
    environment = {key: value for key, value in os.environ.items() if key.startswith(kept)}
    environment.pop("HF_TOKEN", None)
    return environment | {
        "HOME": str(root / "user"),
        "QUIRE_HOME": str(root / "home"),
        "LANG": "C.UTF-8",
        "TERM": "xterm",
        "GIT_CONFIG_NOSYSTEM": "1",
    }
