"""Measure how soon a worker starts, how much memory it takes, and how many can run at once."""

import json
import statistics
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import psutil
from run import QUIRE, ROUNDS, Streaming, home_for

STEPS = 6
REPORT = {"mutatedPaths": [], "validations": [{"name": "n", "passed": True, "evidence": "e"}]}


class Model(ThreadingHTTPServer):
    """The orchestrator dispatches `workers`, and each of those takes `STEPS` slow steps."""

    request_queue_size = 128

    def __init__(self, workers: int, seconds: float) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.workers, self.seconds = workers, seconds
        self.times: dict[str, float] = {}


class Handler(Streaming):
    server: Model

    def reply(self) -> bytes:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        step = sum(message["role"] == "assistant" for message in body["messages"])
        is_main = any(tool["function"]["name"] == "dispatch" for tool in body["tools"])
        self.server.times.setdefault(f"main{step}" if is_main else "worker", time.perf_counter())
        call = ("dispatch", {"tasks": [f"Task {n}." for n in range(self.server.workers)]})
        if not is_main:
            time.sleep(self.server.seconds)
            call = ("write", {"path": f"{time.time_ns()}.txt", "content": "x"})
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        delta = {"tool_calls": [{"index": 0, "id": f"c{step:08}", "function": function}]}
        if step == (1 if is_main else STEPS - 1):
            delta = {"content": json.dumps(REPORT)}
        chunk = json.dumps({"choices": [{"delta": delta, "finish_reason": "stop"}]})
        return f"data: {chunk}\n\ndata: [DONE]\n\n".encode()


def measure(workers: int, seconds: float) -> tuple[float, float, float]:
    """Return the seconds to a worker's first request and to the result, and its peak in MB."""
    with Model(workers, seconds) as model, tempfile.TemporaryDirectory() as project:
        threading.Thread(target=model.serve_forever, args=(0.01,), daemon=True).start()
        with home_for(f"http://127.0.0.1:{model.server_port}") as environment:
            file = Path(environment["QUIRE_HOME"], "config/settings.yaml")
            more = {"autonomy": "full-auto", "budget": {"concurrency": workers}}
            file.write_text(json.dumps(json.loads(file.read_text()) | more))
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            run, peak = (
                psutil.Popen([QUIRE, "run", "Go."], cwd=project, env=environment, **quiet),
                0,
            )
            while run.poll() is None:
                time.sleep(0.5)
                with suppress(psutil.Error):
                    peak = max([peak, *(child.memory_info().rss for child in run.children())])
        model.shutdown()
        if len(list(Path(project).iterdir())) != workers * (STEPS - 1):
            raise SystemExit("A worker did not finish, so nothing was measured.")
    start = model.times["main0"]
    return model.times["worker"] - start, model.times["main1"] - start, peak / 2**20


def main() -> None:
    single = [measure(1, 0.2) for _ in range(ROUNDS)]
    figures = {
        "Dispatch to a worker's first request, ms": 1000 * statistics.median(r[0] for r in single),
        "A worker's memory, MB": max(r[2] for r in single),
        f"32 workers, {STEPS} steps of 10 s, over the ideal": measure(32, 10)[1] / (STEPS * 10),
    }
    for label, value in figures.items():
        print(f"{label:<52}{value:8.2f}", flush=True)


if __name__ == "__main__":
    main()
