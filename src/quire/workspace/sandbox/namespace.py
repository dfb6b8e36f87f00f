"""A network namespace that holds only a loopback, and lasts while Quire keeps it open."""

import os
import shutil
import socket
import sys
from pathlib import Path
from typing import Any

from quire.core.process import Launch, Runner
from quire.core.text import one_line
from quire.workspace.capture import OutputCapture
from quire.workspace.environment import trusted_search_path

_START_SECONDS = 20
# Sends a listening socket and its own namespaces through its input. `socket` is slow to import.
_SEND_DESCRIPTORS = """
import _socket as s, posix, sys
listener = s.socket()
listener.bind(("127.0.0.1", 0))
listener.listen(1024)
spaces = [posix.open("/proc/self/ns/" + name, posix.O_RDONLY) for name in ("user", "net")]
packed = b"".join(each.to_bytes(4, sys.byteorder) for each in (listener.fileno(), *spaces))
s.socket(fileno=0).sendmsg([b"."], [(s.SOL_SOCKET, s.SCM_RIGHTS, packed)])
"""


class NetworkNamespace:
    """A namespace that a command enters by `prefix`, and a `listener` on its loopback."""

    def __init__(self, nsenter: str, listener: int, user: int, network: int) -> None:
        self.listener = socket.socket(fileno=listener)
        self.listener.setblocking(False)
        self._descriptors = (user, network)
        # By their paths, so that no command inherits them.
        own = f"/proc/{os.getpid()}/fd"
        self.prefix = [nsenter, f"--net={own}/{network}"]
        if not os.path.samestat(os.fstat(user), Path("/proc/self/ns/user").stat()):
            self.prefix += [f"--user={own}/{user}", "--preserve-credentials"]

    def close(self) -> None:
        self.listener.close()
        for descriptor in self._descriptors:
            os.close(descriptor)


async def create_namespace(root: Path, runner: Runner) -> NetworkNamespace:
    """Return a namespace in which bubblewrap has been tried, or raise `OSError` with the reason.

    Bubblewrap makes it, since AppArmor may let no other program make a user namespace.
    """
    bwrap = _find_program("bwrap", root)
    nsenter = _find_program("nsenter", root)
    sandbox = [bwrap, "--unshare-user-try", "--ro-bind", "/", "/"]
    sender = [*sandbox, "--unshare-net", sys.executable, "-I", "-S", "-c", _SEND_DESCRIPTORS]
    ours, theirs = socket.socketpair()

    def start_with(start: Any) -> Any:
        return start(stdin=theirs)

    with ours, theirs:
        await _run(runner, Launch(sender, root, _START_SECONDS, start_with=start_with))
        ours.setblocking(False)
        descriptors = socket.recv_fds(ours, 1, 3)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    namespace = NetworkNamespace(nsenter, *descriptors)
    try:
        await _run(runner, Launch([*namespace.prefix, *sandbox, "true"], root, _START_SECONDS))
    except BaseException:
        namespace.close()
        raise
    return namespace


def _find_program(name: str, root: Path) -> str:
    if program := shutil.which(name, path=trusted_search_path(root)):
        return program
    raise OSError(f"{name} is not installed")


async def _run(runner: Runner, launch: Launch) -> None:
    output = OutputCapture()
    if await runner.run(launch, output):
        raise OSError(f"{Path(launch.argv[0]).name} failed ({one_line(output.text, 200)})")
