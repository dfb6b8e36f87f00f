"""`make run`: the agent mends a failing test in a scratch copy of examples/decay."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECK = "python3 -m unittest"
DEFAULT_TASK = f"The mean life is wrong. `{CHECK}` must pass. Do not change the tests."


def main() -> int:
    task = os.environ.get("QUIRE_DEMO_TASK", "").strip() or DEFAULT_TASK
    scratch = Path(tempfile.mkdtemp(prefix="quire-demo-"))
    project = scratch / "decay"
    shutil.copytree(Path(__file__).with_name("decay"), project)
    # The user's settings and sessions are left alone. The model cache is theirs, to be reused.
    environment = os.environ | {
        "QUIRE_CONFIG_DIR": str(scratch / "config"),
        "QUIRE_STATE_DIR": str(scratch / "state"),
        "PYTHONDONTWRITEBYTECODE": "1",
    }

    def succeeds(*command: str, heading: str = "") -> bool:
        print(f"\n== {heading}\n" * bool(heading), end="", flush=True)
        return subprocess.run(command, cwd=project, env=environment).returncode == 0

    succeeds("git", "init", "--quiet")
    succeeds("git", "add", ".")
    is_demo = task == DEFAULT_TASK
    results = {}
    if is_demo:
        results["a test failed before"] = not succeeds(*CHECK.split(), heading="Before")
    quire = (sys.executable, "-m", "quire", "run", "--target", "embedded", "--temperature", "0")
    results["the agent finished"] = succeeds(*quire, "--", task, heading=f"Task: {task}")
    succeeds("git", "add", "--intent-to-add", ".")
    succeeds("git", "--no-pager", "diff", heading="Diff")
    if is_demo:
        results["the tests are unchanged"] = succeeds("git", "diff", "--quiet", "test_decay.py")
        results["the tests pass now"] = succeeds(*CHECK.split(), heading="After")

    print(f"\n== Result, in {project}")
    for claim, holds in results.items():
        print("ok    " if holds else "FAILED", claim)
    if not is_demo:
        print("Nothing here checks your task itself: read the diff.")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
