"""Measure the time to the first request: on first use, later, and with a cloud target over TLS."""

import os
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

import trustme
from run import QUIRE, ROUNDS, Run, home_for, report, serving


def starts(project: Path, *, is_cloud: bool) -> tuple[Run, Run]:
    """Return the first and the second run in one home. A cloud's trust store is the system's."""
    authority = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    seen = Run()
    with serving([], seen, tls=tls if is_cloud else None) as url:
        cloud = {"id": "bench", "runtime": "groq", "url": url, "defaultModel": "openai/gpt-oss-20b"}
        with home_for(url, **({"targets": [cloud]} if is_cloud else {})) as environment:
            bundle = Path(environment["HOME"], "ca.pem")
            system = Path(ssl.get_default_verify_paths().cafile or os.devnull).read_bytes()
            bundle.write_bytes(system + authority.cert_pem.bytes())
            environment |= {"SSL_CERT_FILE": str(bundle), "GROQ_API_KEY": "made-up-key"}
            runs = []
            for _ in range(2):
                started = time.perf_counter()
                argv = [QUIRE, "run", "Do the task."]
                subprocess.run(argv, cwd=project, env=environment, capture_output=True, check=True)
                runs.append(Run(started, arrived=seen.arrived[-1:]))
    return runs[0], runs[1]


def start_ms(run: Run) -> float:
    return 1000 * (run.arrived[0] - run.started)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[starts(Path(folder), is_cloud=c) for c in (False, True)] for _ in range(ROUNDS)]
    for name, pairs in zip(("A local", "A cloud"), zip(*rounds, strict=True), strict=True):
        report(f"{name} target, to the first request, ms", [p[1] for p in pairs], start_ms)
        report("  the first time", [p[0] for p in pairs], start_ms)


if __name__ == "__main__":
    main()
