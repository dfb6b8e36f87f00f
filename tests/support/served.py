"""A model server to run as a job. It names its job, and is steered by files in a folder.

| File | Effect |
|---|---|
| `loading` | It does not listen until the file has gone |
| `hold` | It writes `asked`, and does not answer until `hold` has gone |
| `stall` | It streams half of a reply, removes the file, and sends no more |
| `crash` | It exits when it is asked |
| `run` | It has that command run, and repeats the result |
| `show` | It has that file read, and repeats the result |
"""

import os
import sys
import time
from pathlib import Path

from server import Server, calls, delta, refuses, says, stream

FOLDER = Path(sys.argv[1])
JOB = os.environ["SLURM_JOB_ID"]
KEY = os.environ["API_KEY"]


def wait_while(name):
    while (FOLDER / name).exists():
        time.sleep(0.05)


class JobServer(Server):
    def answer(self, request):
        if f"Bearer {KEY}" not in request.headers.values():
            return refuses(401, "wrong key")
        if (FOLDER / "crash").exists():
            print("CUDA out of memory", flush=True)
            os._exit(1)
        (FOLDER / "asked").write_text(JOB)
        wait_while("hold")
        if (FOLDER / "stall").exists():
            (FOLDER / "stall").unlink()
            return stream(delta(content="HALF OF A REPLY\n\n"), 999)
        if "<operations>" in request.messages[0]["content"]:
            (FOLDER / "reflected").write_text(JOB)
        elif (FOLDER / "show").exists() and not request.results:
            return calls("read", path=(FOLDER / "show").read_text())
        elif (FOLDER / "run").exists() and not request.results:
            return calls("bash", command=(FOLDER / "run").read_text(), timeout_ms=600_000)
        return says(" ".join([*request.results, f"From job {JOB}"]))


assert Path(os.environ["API_KEY_FILE"]).read_text().strip() == KEY
print(f"Reading the weights, with the key {KEY}", flush=True)
wait_while("loading")
server = JobServer(port=int(os.environ["PORT"]))
server.pages["/v1/models"] = {"data": [{"id": "m", "max_model_len": 50_000}]}
time.sleep(999)
