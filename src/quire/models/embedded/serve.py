"""The model server's process: fetch the weights, start llama.cpp, report, and wait."""

import json
import os
import signal
import sys
import urllib.request
from pathlib import Path
from typing import Any

import msgspec
import psutil
import xllamacpp

from quire.core.errors import QuireError, explain
from quire.core.records import to_json
from quire.models.embedded.catalog import CATALOG
from quire.models.embedded.launch import Failed, Ready, Report, ServeRequest
from quire.models.embedded.weights import Weights
from quire.models.route import ASSUMED_WINDOW


def main() -> None:
    order = msgspec.json.decode(sys.stdin.buffer.read(), type=ServeRequest)
    reports = os.dup(1)
    os.dup2(2, 1)  # whatever the libraries print goes to the log

    def report(news: Report) -> None:
        os.write(reports, to_json(news) + b"\n")

    try:
        name, path = Weights(Path(order.folder), report).obtain(order.model)
        listed = CATALOG.get(name)
        window = order.window or (listed.window if listed else ASSUMED_WINDOW)
        server = xllamacpp.Server(_parameters(order, path, window))
        report(_ready(server.listening_address, name, order.key))
    except OSError as error:
        report(Failed(f"{explain(error)}."))
    except (QuireError, RuntimeError) as error:
        report(Failed(str(error)))
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # there is nothing to save
        while True:
            signal.pause()


def _parameters(order: ServeRequest, path: Path, window: int) -> Any:
    parameters = xllamacpp.CommonParams()
    parameters.model.path = str(path)
    parameters.hostnames = ["127.0.0.1"]
    parameters.port = 0
    parameters.api_keys = [order.key]
    parameters.ui = False
    parameters.n_ctx = window
    parameters.n_parallel = 1
    parameters.verbosity = 1  # errors only
    parameters.cpuparams.n_threads = parameters.cpuparams_batch.n_threads = _cores()
    if order.kv_cache not in (None, "none", "false"):
        kind = getattr(xllamacpp.ggml_type, f"GGML_TYPE_{order.kv_cache.upper()}")
        parameters.cache_type_k = parameters.cache_type_v = kind
    return parameters


def _cores() -> int:
    """Count physical cores, but no more than a scheduler has granted."""
    granted = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or 1, granted or 1)


def _ready(url: str, name: str, key: str) -> Ready:
    """Ask the server for the window that it really has, and for the model's size."""
    request = urllib.request.Request(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        facts = json.load(response)["data"][0]["meta"]
    has_gpu = any(device["type"].name.endswith("GPU") for device in xllamacpp.get_device_info())
    return Ready(url, name, facts["n_ctx"], facts["n_params"], has_gpu)


if __name__ == "__main__":
    main()
