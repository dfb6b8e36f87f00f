"""Measure the figures in docs/benchmarks.md, with the installed command and a loopback model."""

import json
import os
import ssl
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from resource import struct_rusage
from typing import Any

ROUNDS = 7
STEPS = 200
QUIRE = Path(sys.executable).with_name("quire")

Call = tuple[str, dict[str, Any]]


@dataclass
class Run:
    """One run, as the server and the operating system saw it. Times are in seconds."""

    started: float = 0
    ended: float = 0
    peak_mb: float = 0
    arrived: list[float] = field(default_factory=list)
    answered: list[float] = field(default_factory=list)
    first_body: bytes = b""
    prompts: list[str] = field(default_factory=list)
    summaries: int = 0

    def overheads_ms(self) -> list[float]:
        return [1000 * (b - a) for a, b in zip(self.answered, self.arrived[1:], strict=False)]


class Streaming(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self) -> bytes:
        raise NotImplementedError

    def do_POST(self) -> None:
        reply = self.reply()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(
    calls: list[Call],
    run: Run,
    keep_prompts: bool = False,
    thinking: float = 0,
    answer: Sequence[str] = ("Done.",),
    tls: ssl.SSLContext | None = None,
) -> Iterator[str]:
    """Answer each request with the next call, and the last with the pieces of an answer."""

    class Handler(Streaming):
        def reply(self) -> bytes:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            run.arrived.append(time.perf_counter())
            run.first_body = run.first_body or body
            if keep_prompts:
                request = json.loads(body)
                run.prompts.append(json.dumps([request["tools"], request["messages"]]))
            step = len(run.answered) - run.summaries
            deltas: list[dict[str, Any]] = [{"content": piece} for piece in answer]
            if b'"tool_choice":"none"' in body[:20_000]:
                run.summaries += 1
            elif step < len(calls):
                function = {"name": calls[step][0], "arguments": json.dumps(calls[step][1])}
                deltas = [{"tool_calls": [{"index": 0, "id": f"c{step:08}", "function": function}]}]
            choices = [
                *({"delta": each} for each in deltas),
                {"delta": {}, "finish_reason": "stop"},
            ]
            chunks = (json.dumps({"choices": [choice]}) for choice in choices)
            reply = "".join(f"data: {chunk}\n\n" for chunk in (*chunks, "[DONE]")).encode()
            time.sleep(thinking)
            run.answered.append(time.perf_counter())
            return reply

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def home_for(url: str, window: int = 1_000_000, **more: object) -> Iterator[dict[str, str]]:
    """Yield a clean environment in which that server is the only target."""
    with tempfile.TemporaryDirectory() as home:
        target = {"id": "bench", "runtime": "openai-compat", "url": url, "defaultModel": "m"}
        settings = {"targets": [target | {"capabilities": {"contextWindow": window}}], **more}
        Path(home, "config").mkdir()
        Path(home, "config/settings.yaml").write_text(json.dumps(settings))
        yield {"PATH": os.environ["PATH"], "HOME": home, "QUIRE_HOME": home}


@contextmanager
def empty_project() -> Iterator[Path]:
    """Yield a folder with no neighbours, since Quire would hide the secret files in those."""
    with tempfile.TemporaryDirectory() as folder:
        (project := Path(folder, "project")).mkdir()
        yield project


def measure(
    project: Path,
    calls: list[Call],
    window: int = 1_000_000,
    keep_prompts: bool = False,
    thinking: float = 0,
    **more: object,
) -> Run:
    run = Run()
    with (
        serving(calls, run, keep_prompts, thinking) as url,
        home_for(url, window, **more) as environment,
    ):
        run.started = time.perf_counter()
        process = subprocess.Popen(
            [QUIRE, "run", "--autonomy", "full-auto", "Do the task."],
            cwd=project,
            env=environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        run.ended = time.perf_counter()
    if status != 0 or len(run.arrived) <= len(calls):
        sys.exit("A run did not finish, so nothing was measured.")
    run.peak_mb = peak_mb(usage)
    return run


def peak_mb(usage: struct_rusage) -> float:
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def prompt_tokens(run: Run) -> float:
    body = json.loads(run.first_body)
    tools = json.dumps(body["tools"], separators=(",", ":"))
    return (len(body["messages"][0]["content"]) + len(tools)) / 4


def prefill(run: Run) -> int:
    """Count the characters that a server with one exact-prefix cache would have to compute."""
    pairs = zip(["", *run.prompts], run.prompts, strict=False)
    return sum(len(new) - len(os.path.commonprefix([old, new])) for old, new in pairs)


def report(label: str, runs: list[Run], figure: Callable[[Run], float], digits: int = 0) -> None:
    values = sorted(map(figure, runs))
    spread = f"  ({values[0]:.{digits}f} to {values[-1]:.{digits}f})" * (values[0] != values[-1])
    print(f"{label:<52}{statistics.median(values):8.{digits}f}{spread}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder)
        for n in range(STEPS):
            lines = (f"value_{n:03}_{k:03} = compute({k}, scale=1.0e-3)\n" for k in range(100))
            (project / f"m{n}.py").write_text("".join(lines))
        with (project / "run.log").open("wb") as log:
            log.write(b"step ok\n" * 2000)
            log.seek(10 * 2**30)  # sparse, so that it needs no disk
            log.write(b"step ok\n" * 200_000)

        report("System text and tools, tokens", [measure(project, [])], prompt_tokens)
        report("The same for an 8k window, tokens", [measure(project, [], 8_192)], prompt_tokens)
        reads: list[Call] = [("read", {"path": f"m{n}.py"}) for n in range(STEPS)]
        runs = [measure(project, reads) for _ in range(ROUNDS)]
        report(
            f"Overhead of a step at step {STEPS}, ms",
            runs,
            lambda run: statistics.median(run.overheads_ms()[-20:]),
            digits=1,
        )
        report(f"Peak memory over {STEPS} steps, MB", runs, lambda run: run.peak_mb)
        runs = [
            measure(project, [("read", {"path": "run.log", "tail": 50})]) for _ in range(ROUNDS)
        ]
        report("A step that reads the tail of a 10 GB log, ms", runs, lambda r: r.overheads_ms()[0])
        flood = measure(project, [("bash", {"command": "yes residual 1e-9 | head -c 2000000000"})])
        report("Peak memory while a command prints 2 GB, MB", [flood], lambda run: run.peak_mb)
        # Last, because a child's peak memory counts what this process holds when it forks.
        roomy, tight = (measure(project, reads, size, True) for size in (1_000_000, 32_000))
        report("200 reads in a 32k window: summaries", [tight], lambda run: run.summaries)
        report("  and prefill ratio", [tight], lambda run: prefill(run) / prefill(roomy), digits=2)


if __name__ == "__main__":
    main()
