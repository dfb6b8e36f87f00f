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

from quire.core.errors import QuireError, describe_error
from quire.core.records import to_json
from quire.models.embedded.catalog import EMBEDDED_MODELS
from quire.models.embedded.launch import Failed, Ready, Report, ServeRequest
from quire.models.embedded.weights import ModelStore
from quire.models.route import ASSUMED_WINDOW


def main() -> None:
    options = msgspec.json.decode(sys.stdin.buffer.read(), type=ServeRequest)
    reports = os.dup(1)
    os.dup2(2, 1)  # whatever the libraries print goes to the log

    def report(message: Report) -> None:
        os.write(reports, to_json(message) + b"\n")

    try:
        name, path = ModelStore(Path(options.folder), report).obtain(options.model)
        listed = EMBEDDED_MODELS.get(name)
        window = options.window or (listed.window if listed else ASSUMED_WINDOW)
        server = xllamacpp.Server(_llama_parameters(options, path, window))
        report(_query_ready(server.listening_address, name, options.key))
    except OSError as error:
        report(Failed(f"{describe_error(error)}."))
    except (QuireError, RuntimeError) as error:
        report(Failed(str(error)))
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # there is nothing to save
        while True:
            signal.pause()


def _llama_parameters(options: ServeRequest, path: Path, window: int) -> Any:
    parameters = xllamacpp.CommonParams()
    parameters.model.path = str(path)
    parameters.hostnames = ["127.0.0.1"]
    parameters.port = 0
    parameters.api_keys = [options.key]
    parameters.ui = False
    parameters.n_ctx = window
    parameters.n_parallel = 1
    parameters.verbosity = 1  # errors only
    parameters.cpuparams.n_threads = parameters.cpuparams_batch.n_threads = _count_cores()
    if options.kv_cache not in (None, "none", "false"):
        kind = getattr(xllamacpp.ggml_type, f"GGML_TYPE_{options.kv_cache.upper()}")
        parameters.cache_type_k = parameters.cache_type_v = kind
    return parameters


def _count_cores() -> int:
    """Count physical cores, but no more than a scheduler has granted."""
    granted = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or 1, granted or 1)


def _query_ready(url: str, name: str, key: str) -> Ready:
    """Ask the server for the window that it really has, and for the model's size."""
    request = urllib.request.Request(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        meta = json.load(response)["data"][0]["meta"]
    has_gpu = any(device["type"].name.endswith("GPU") for device in xllamacpp.get_device_info())
    return Ready(url, name, meta["n_ctx"], meta["n_params"], has_gpu)


if __name__ == "__main__":
    main()
