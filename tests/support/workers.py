"""A scripted server for an orchestrator and its workers, which ask in any order."""

import json

from quire.ledger.store import WORKERS_FOLDER
from support.server import calls, says

CHECK = {"name": "looked", "passed": True, "evidence": "read it"}


def report(*paths):
    return says(json.dumps({"mutatedPaths": paths, "validations": [CHECK]}))


def verdict(passed, evidence="fine"):
    check = {"name": "review", "passed": passed, "evidence": evidence}
    return says(json.dumps({"verdict": "pass" if passed else "fail", "checks": [check]}))


def makes(path, content="made\n"):
    return [calls("write", path=path, content=content), report(path)]


def waits_for(path):
    return calls("bash", command=f"until [ -e {path} ]; do sleep 0.02; done")


def tools_of(request):
    return [tool["function"]["name"] for tool in request.body.get("tools", ())]


def told(request):
    return "\n".join(str(m["content"]) for m in request.messages if m["role"] == "user")


def serve_dispatcher(rig, main=(), scripts=(), **settings):
    """`scripts` has a script, or a function that gives one, by words of the worker's prompt."""

    def answer(request):
        if "dispatch" in tools_of(request):
            script = [*main, *[says("Done.")] * 9]
        else:
            script = next(s for words, s in dict(scripts).items() if words in told(request))
            script = script(request) if callable(script) else script
        step = script[sum(m["role"] == "assistant" for m in request.messages)]
        return step(request) if callable(step) else step

    return rig.serve(*[answer] * 500, **{"autonomy": "full-auto"} | settings)


def asked_by_workers(server, words=""):
    return [r for r in server.requests if "dispatch" not in tools_of(r) and words in told(r)]


def ledgers_of_workers(rig):
    ledgers = rig.home.glob(f"state/sessions/{WORKERS_FOLDER}/*/current.jsonl")
    return "".join(path.read_text() for path in ledgers)


def worker_receipts(rig):
    return [receipt for receipt in rig.receipts if receipt["worker"]]


def settlements(rig):
    return [receipt["worker"]["settlement"] for receipt in worker_receipts(rig)]


def worker_processes(rig):
    return [p for p in rig.processes() if p.info["cmdline"][-2:] == ["quire", "worker"]]
