"""The transport that runs a worker on another host, through OpenSSH."""

import shlex
from pathlib import Path

from quire.core.errors import UsageError
from quire.core.process import Launch
from quire.dispatch.transports.local import LocalTransport

_SSH_FAILED = 255
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=10",
    # A master connection that the user has opened is shared. One of Quire's own would end with
    # the first worker and take the others with it, so none is opened.
    "ControlMaster=no",
    "RemoteCommand=none",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=8",
)


class SshTransport(LocalTransport):
    """Runs on the node's `host` what the local transport would run here."""

    is_remote = True

    def launch(self, script: str) -> Launch:
        node = self.node
        if not node.host:
            raise UsageError(f"The node `{node.id}` needs a `host`.")
        identity = node.identity_file and str(Path(node.identity_file).expanduser())
        flags = {"-l": node.user, "-p": node.port, "-i": identity}
        options = [word for flag, value in flags.items() if value for word in (flag, str(value))]
        options += (f"-o{option}" for option in _OPTIONS)
        # csh would expand `!` even within quotes.
        line = shlex.join(super().launch(script).argv).replace("!", r"'\!'")
        return Launch(("ssh", "-T", *options, "--", node.host, f"exec {line}"), self.root)

    def is_disconnect(self, status: int) -> bool:
        return status == _SSH_FAILED
