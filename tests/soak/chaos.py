"""Run Quire, strike it at a seeded point, and then have it go on: `chaos.py FAULT`.

Its JSON lines are passed on. The last command of the run waits for the file `go`, so the fault
always comes in time.
"""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

LINES_BEFORE_THE_WAIT = 50
SIGNALS = {"sigint-mid-tool": signal.SIGINT, "sigint": signal.SIGINT, "sigkill": signal.SIGKILL}


def quire(*arguments):
    command = [*shlex.split(os.environ["QUIRE_ENTRY"]), "run", "--json", "--autonomy=full-auto"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *arguments], **pipes)


@contextmanager
def small_disk():
    """Have Quire's state on a file system of its own, and yield a file by which to fill it."""
    state, disk = os.environ["QUIRE_STATE_DIR"], tempfile.mkdtemp()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    os.environ["QUIRE_STATE_DIR"] = f"{disk}/state"
    try:
        yield Path(disk, "ballast")
    finally:
        shutil.copytree(f"{disk}/state", state, symlinks=True)
        subprocess.run(["umount", "-l", disk], check=True)
        os.rmdir(disk)


def strike(fault, process, ballast):
    """Tell whether the fault came while the run was going on."""
    if fault in SIGNALS:
        process.send_signal(SIGNALS[fault])
        return process.poll() is None or process.returncode != 0
    is_full = False
    with suppress(OSError), open(ballast or os.devnull, "wb", buffering=0) as file:
        while is_full := bool(ballast):
            file.write(bytes(65_536))
    Path("go").touch()
    return is_full


def redact_run(fault, seed, ballast):
    """Return the exit status, and whether the fault is known to have come."""
    chance, is_injected = random.Random(f"{fault} {seed}"), False
    cut = f" CUT {chance.randrange(5)} {chance.randrange(4)} {chance.choice([1, 2, 9])} {seed}"
    point = 1 if fault == "cut-stream" else chance.randint(1, LINES_BEFORE_THE_WAIT)
    with quire("CHAOS" + cut * (fault == "cut-stream")) as process:
        for number, line in enumerate(process.stdout, start=1):
            print(line.rstrip("\n"), flush=True)
            is_injected |= fault == "cut-stream" and '"notice"' in line and "Retry" in line
            if "WAITING\\n" in line if fault == "sigint-mid-tool" else number == point:
                time.sleep(chance.choice([0, 0.002, 0.01, 0.05, 0.3]) * chance.random())
                is_injected, fault = (
                    strike(fault, process, ballast),
                    fault.removesuffix("-mid-tool"),
                )
                point = 0
        require_no_traceback(process)
    return 128 - process.returncode if process.returncode < 0 else process.returncode, is_injected


def require_no_traceback(process):
    if "Traceback" in (said := process.stderr.read()):
        sys.exit(said)


def main(fault):
    seed = 42 + int(os.environ["QUIRE_EVAL_REPEAT"])
    with small_disk() if fault == "full-disk" else nullcontext() as ballast:
        status, is_injected = redact_run(fault, seed, ballast)
        if ballast:
            ballast.unlink(missing_ok=True)
        facts = {"seed": seed, "fault": fault, "faultInjected": is_injected, "exitCode": status}
        print(json.dumps({"type": "quire_soak_chaos", **facts}), flush=True)
        with quire("--continue", "RESUMED") as process:
            print(process.stdout.read(), flush=True)
            require_no_traceback(process)
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
