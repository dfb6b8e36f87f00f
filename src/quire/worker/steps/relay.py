"""A script that has another process run a program, on the caller's own streams.

Usage:
  relay.py launcher WORD...    in a sandbox, hands a call of the launcher to the broker
  relay.py task NODE_VARIABLE  as a task of the real launcher, hands itself to the node's host
  relay.py serve               in a sandbox, runs the tasks that arrive at the socket on its input

A client sends a request and its descriptors, and then a byte for each signal that it gets. The
answer is the exit status. If the client dies, so does the program.

This module imports nothing from Quire, so that the script starts quickly.
"""

import json
import os
import re
import resource
import signal
import socket
import struct
import sys
import threading
from contextlib import suppress

BROKER_VARIABLE = "QUIRE_BROKER"
STEP_VARIABLE = "QUIRE_STEP_"
SECRET_VARIABLE = "QUIRE_HOST_SECRET"

FORWARDED = [
    signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "CONT")
]
_MAX_REQUEST = 16 << 20
_LIMITS = ("CORE", "STACK", "NOFILE", "AS", "DATA", "FSIZE", "CPU")
_GPU_FILES = {
    "CUDA_VISIBLE_DEVICES": ("/dev", "nvidia"),
    "ROCR_VISIBLE_DEVICES": ("/dev/dri", "renderD"),
}
_SPAWN = re.compile(rb"(?i)mcmd=|cmd=(spawn|mcmd)")
_OF_THE_SANDBOX = re.compile(r"(?i).*_proxy|QUIRE_PROCESS")

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    Request = dict[str, Any]


def host_address(name: str, node: str) -> str:
    return f"\0quire-{name}-{node}"


def receive(connection: socket.socket) -> "tuple[Request, list[int]]":
    """Return a client's request and descriptors, or raise `OSError` or `ValueError`."""
    head, descriptors, _, _ = socket.recv_fds(connection, 4, 4)
    try:
        body = b""
        size = min(int.from_bytes(head), _MAX_REQUEST)
        while len(body) < size and (more := connection.recv(size - len(body))):
            body += more
        return dict(json.loads(body)), descriptors
    except BaseException:
        for each in descriptors:
            os.close(each)
        raise


def send_status(connection: socket.socket, status: int) -> None:
    with suppress(OSError):
        connection.send(struct.pack("i", status))


def _ask(connection: socket.socket, request: "Request", descriptors: list[int]) -> int:
    """Send a request, pass on signals until it has run, and return its status."""
    body = json.dumps(request).encode()
    socket.send_fds(connection, [len(body).to_bytes(4)], descriptors)
    connection.sendall(body)
    for each in FORWARDED:
        signal.signal(each, lambda number, _: connection.send(bytes([number])))
    if len(answer := connection.recv(4)) < 4:
        raise ConnectionError("its sandbox has ended")
    return int(struct.unpack("i", answer)[0])


def _exit_with(status: int) -> "NoReturn":
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status & 0xFF)


def _given_environment() -> dict[str, str]:
    """Return the environment as it was before Python set a locale in it."""
    with open("/proc/self/environ", "rb") as file:  # noqa: PTH123
        entries = os.fsdecode(file.read()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def _call_launcher(words: list[str]) -> int:
    env = _given_environment()
    secret, _, path = env.pop(BROKER_VARIABLE, "").partition(":")
    if not path:
        sys.exit(
            f"quire: a step can be started only by the command itself, with ${BROKER_VARIABLE}."
        )
    request = {
        "secret": secret,
        "words": words,
        "cwd": os.getcwd(),  # noqa: PTH109
        "env": env,
        "umask": os.umask(0),
        "limits": {n: resource.getrlimit(getattr(resource, f"RLIMIT_{n}"))[0] for n in _LIMITS},
    }
    connection = socket.socket(socket.AF_UNIX)
    os.chdir(path)  # since a socket's path must be short
    connection.connect("socket")
    return _ask(connection, request, [0, 1, 2])


def _hand_over_task(node_variable: str) -> int:
    env = _given_environment()
    count = sum(name.startswith(STEP_VARIABLE) for name in env)
    request = json.loads("".join(env.pop(f"{STEP_VARIABLE}{n}") for n in range(count)))
    inherited = request.pop("inherited")
    request["env"] |= {name: value for name, value in env.items() if name not in inherited}
    request |= {"cpus": list(os.sched_getaffinity(0)), "gpus": _usable_gpus()}
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(host_address(request["host"], env[node_variable]))
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    if struct.unpack("iII", peer)[1] != os.getuid():
        raise ConnectionError("its sandbox has ended")
    if "PMI_FD" not in env:
        return _ask(connection, request, [0, 1, 2])
    server = socket.socket(fileno=int(env["PMI_FD"]))
    server.setblocking(True)
    ours, theirs = socket.socketpair()
    upward = threading.Thread(target=_copy_pmi, args=(ours, server), daemon=True)
    upward.start()
    threading.Thread(target=_copy_pmi, args=(server, ours), daemon=True).start()
    status = _ask(connection, request, [0, 1, 2, theirs.fileno()])
    theirs.close()
    upward.join(1)  # for its last words, such as an abort
    return status


def _copy_pmi(source: socket.socket, sink: socket.socket) -> None:
    """Pass on PMI's messages up to a request to spawn, which would be run outside the sandbox."""
    seen = b""
    with suppress(OSError):
        while data := source.recv(1 << 16):
            if _SPAWN.search(seen := seen[-16:] + data):
                os.write(2, b"quire: tasks cannot spawn others through PMI. Use mpirun.\n")
                source.shutdown(socket.SHUT_RDWR)
                return
            sink.sendall(data)


def _usable_gpus() -> dict[str, list[int]]:
    """Return, for each variable that counts GPUs, the devices that this process may open."""
    found = {}
    for variable, (folder, prefix) in _GPU_FILES.items():
        with suppress(OSError):
            ends = (name.removeprefix(prefix) for name in os.listdir(folder))  # noqa: PTH208
            numbers = sorted(int(end) for end in ends if end.isdigit())
            found[variable] = [n for n in numbers if os.access(f"{folder}/{prefix}{n}", os.R_OK)]
    return found


def renumber_gpus(visible: str, of_task: list[int], of_host: list[int]) -> str:
    """Count among the host's GPUs those that the scheduler has counted among a task's own."""
    try:
        return ",".join(str(of_host.index(of_task[int(each)])) for each in visible.split(","))
    except (ValueError, IndexError):
        return visible


def _serve() -> None:
    import hmac
    import subprocess  # noqa: F401  (once, for all the forks)

    listener = socket.socket(fileno=0)
    secret = os.environ.pop(SECRET_VARIABLE)
    gpus = _usable_gpus()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            try:
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                request, descriptors = receive(connection)
                if hmac.compare_digest(request["secret"], secret):
                    send_status(connection, _run_task(connection, request, descriptors, gpus))
            finally:
                os._exit(0)


def _task_environment(request: "Request", gpus: dict[str, list[int]]) -> dict[str, str]:
    env = {name: value for name, value in request["env"].items() if name != BROKER_VARIABLE}
    env |= {name: value for name, value in os.environ.items() if _OF_THE_SANDBOX.fullmatch(name)}
    for name in gpus.keys() & request["gpus"].keys() & env.keys():
        env[name] = renumber_gpus(env[name], request["gpus"][name], gpus[name])
    return env | {"PWD": request["cwd"]}


def _take_on_limits(request: "Request") -> None:
    """Give this process what a task would have inherited from the launcher."""
    os.umask(request["umask"])
    for each in FORWARDED:
        signal.signal(each, signal.SIG_DFL)
    with suppress(OSError):
        os.sched_setaffinity(0, request["cpus"])
    for name, soft in request["limits"].items():
        limit = getattr(resource, f"RLIMIT_{name}")
        with suppress(ValueError):
            resource.setrlimit(limit, (soft, resource.getrlimit(limit)[1]))


def _run_task(
    connection: socket.socket, request: "Request", streams: list[int], gpus: dict[str, list[int]]
) -> int:
    import subprocess

    env = _task_environment(request, gpus)
    if streams[3:]:
        env["PMI_FD"] = str(streams[3])
    try:
        task = subprocess.Popen(
            request["argv"],
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=streams[3:],
            cwd=request["cwd"],
            env=env,
            start_new_session=True,
            preexec_fn=lambda: _take_on_limits(request),
        )
    except OSError as error:
        os.write(streams[2], os.fsencode(f"quire: {error.filename}: {error.strerror}\n"))
        return 127 if isinstance(error, FileNotFoundError) else 126
    for each in streams:
        os.close(each)

    def send_signal(number: int) -> None:
        with suppress(OSError):
            os.killpg(task.pid, number)

    def pass_signals() -> None:
        with suppress(OSError):
            while number := connection.recv(1):
                send_signal(number[0])
        send_signal(signal.SIGKILL)

    threading.Thread(target=pass_signals, daemon=True).start()
    status = task.wait()
    send_signal(signal.SIGKILL)
    return status


def main() -> None:
    role, *words = sys.argv[1:]
    if role == "serve":
        _serve()
    try:
        _exit_with(_call_launcher(words) if role == "launcher" else _hand_over_task(words[0]))
    except OSError as error:
        sys.exit(f"quire: the {role} on {os.uname().nodename} failed: {error.strerror or error}.")


if __name__ == "__main__":
    main()
