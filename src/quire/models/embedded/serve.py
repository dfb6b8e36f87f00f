"""The model server's process: it starts llama.cpp, and ends when its last user has gone.

Its arguments are the registry's folder, the server's id, and its options as JSON.
"""

import json
import os
import signal
import sys
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any

import msgspec
import psutil

from quire.core.errors import QuireError, describe_error
from quire.core.records import new_id
from quire.models.embedded.registry import Ready, ServeOptions, ServerRegistry

_WATCH_SECONDS = 0.25


def main() -> None:
    folder, server, options = sys.argv[1:]
    registry = ServerRegistry(Path(folder), server)
    try:
        if registry.claim():
            threading.Thread(target=_exit_when_unused, args=(registry,), daemon=True).start()
            _serve(registry, msgspec.json.decode(options, type=ServeOptions))
    except OSError as error:
        sys.exit(f"{describe_error(error)}.")
    except (QuireError, RuntimeError) as error:
        sys.exit(str(error))
    finally:
        registry.leave()


def _exit_when_unused(registry: ServerRegistry) -> None:
    try:
        while registry.has_users():
            time.sleep(_WATCH_SECONDS)
        registry.leave()
    finally:
        os._exit(0)  # there is nothing to save


def _serve(registry: ServerRegistry, options: ServeOptions) -> None:
    import xllamacpp  # only now, so that a process which is not needed leaves quickly

    key = new_id(40)
    server = xllamacpp.Server(_llama_parameters(options, key))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    registry.publish(_query_ready(server.listening_address, key))
    while True:
        signal.pause()


def _llama_parameters(options: ServeOptions, key: str) -> Any:
    import xllamacpp

    parameters = xllamacpp.CommonParams()
    parameters.model.path = options.weights
    parameters.hostnames = ["127.0.0.1"]
    parameters.port = 0
    parameters.api_keys = [key]
    parameters.ui = False
    parameters.n_ctx = options.window
    parameters.n_parallel = 1
    parameters.verbosity = 1  # errors only
    parameters.cpuparams.n_threads = parameters.cpuparams_batch.n_threads = _count_cores()
    kind = getattr(xllamacpp.ggml_type, f"GGML_TYPE_{options.kv_cache.upper()}")
    parameters.cache_type_k = parameters.cache_type_v = kind
    return parameters


def _count_cores() -> int:
    """Count physical cores, but no more than a scheduler has granted."""
    granted = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return min(psutil.cpu_count(logical=False) or 1, granted or 1)


def _query_ready(url: str, key: str) -> Ready:
    """Ask the server for the window that it really has, and for the model's size."""
    import xllamacpp

    request = urllib.request.Request(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        meta = json.load(response)["data"][0]["meta"]
    has_gpu = any(device["type"].name.endswith("GPU") for device in xllamacpp.get_device_info())
    return Ready(url, key, meta["n_ctx"], meta["n_params"], has_gpu)


if __name__ == "__main__":
    main()
