"""The files through which processes on one host find a shared server, and it finds its users.

Each file is named `SERVER-ROLE@OWNER`, and counts only while the process that owns it lives. The
server's file is empty until it is ready. No other version of Quire reads them.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec

from quire.core.records import Record, new_id, to_json
from quire.core.version import VERSION
from quire.storage.owners import is_alive_here, this_process
from quire.storage.saving import file_lock, save_atomically

# A job's server ends with the job, and has only the devices that the job was given.
_LAUNCH_VARIABLES = re.compile(r"SLURM_JOB_ID|PBS_JOBID|\w+_VISIBLE_DEVICES|GGML_\w+")


class ServeOptions(Record, frozen=True):
    """What a server is launched with. `weights` is the real path of a GGUF file."""

    weights: str
    window: int
    kv_cache: str


class Ready(Record, frozen=True):
    """A server that is listening, with its model loaded."""

    url: str
    key: str
    window: int
    parameters: int
    has_gpu: bool


def server_id(options: ServeOptions) -> str:
    """Return a name that two processes agree on only if one server can serve them both."""
    status = Path(options.weights).stat()
    variables = sorted(item for item in os.environ.items() if _LAUNCH_VARIABLES.fullmatch(item[0]))
    # Containers, and hosts that were never named, can have one name and not see each other.
    namespaces = sorted(str(link.readlink()) for link in Path("/proc/self/ns").glob("[np][ei][td]"))
    boot = [file.read_text() for file in Path("/proc/sys/kernel/random").glob("boot_id")]
    host = os.uname().nodename, boot, namespaces, os.getuid()
    facts = VERSION, host, options, status.st_size, status.st_mtime_ns, variables
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


class ServerRegistry:
    """The entries of one server and its users, in a private folder that hosts may share."""

    def __init__(self, folder: Path, server: str) -> None:
        self.folder = folder
        self.server = server
        self._as_server = folder / f"{server}-server@{this_process()}"
        self._as_user = folder / f"{server}-user-{new_id()}@{this_process()}"

    def join(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._as_user.touch(mode=0o600)

    def claim(self) -> bool:
        """Become the server, unless another process is."""
        with file_lock(self.folder / self.server):
            if self.has_server():
                return False
            self._as_server.touch(mode=0o600)
            return True

    def publish(self, ready: Ready) -> None:
        save_atomically(self._as_server, to_json(ready), sync=False)

    def leave(self) -> None:
        for entry in (self._as_user, self._as_server):
            entry.unlink(missing_ok=True)

    def has_users(self) -> bool:
        return bool(self._living("user"))

    def has_server(self) -> bool:
        return bool(self._living("server"))

    def find_ready(self) -> Ready | None:
        for entry in self._living("server"):
            with suppress(FileNotFoundError):
                if data := entry.read_bytes():
                    return msgspec.json.decode(data, type=Ready)
        return None

    def _living(self, role: str) -> list[Path]:
        """Return the entries of running processes, and delete the others."""
        living = []
        for entry in self.folder.glob(f"{self.server}-{role}*@*"):
            if is_alive_here(entry.name.partition("@")[2]):
                living.append(entry)
            else:
                entry.unlink(missing_ok=True)
        return living
