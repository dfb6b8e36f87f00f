"""A session's network: one private loopback for its commands, and a proxy to the allowed hosts."""

import asyncio
import os
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from quire.core.errors import describe_error
from quire.core.hosts import HostPattern, valid_hosts
from quire.core.process import Runner
from quire.core.records import Record, new_id
from quire.workspace.sandbox.namespace import NetworkNamespace, create_namespace

if TYPE_CHECKING:
    from quire.workspace.sandbox.proxy import HttpProxy

_MAX_CONNECTIONS = 200  # each takes two of Quire's descriptors, of which there may be 1,024
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
# These name the site's proxy, which cannot be reached from inside, and may hold its password.
_SITE_PROXY_VARIABLE = re.compile(r"(?i)(.*_)?(https?|ftp|all|socks5?|rsync|pip|config)_proxy")
_OWN_NAMES = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class CommandNetwork(Record, frozen=True):
    """How one command joins its session's network. With no `prefix`, it gets a loopback of its own.

    The proxy adds to `refusals` why it turned each request down, while the command runs.
    """

    prefix: Sequence[str] = ()
    environment: Mapping[str, str | None] = {}
    refusals: list[str] = []


class _Refusals(list[str]):
    """A list that can be held weakly."""


class SessionNetwork:
    """The network namespace and the proxy of one session. Both are made when first needed.

    At the proxy, a password stands for a command's hosts, and a user name for the command.
    """

    def __init__(self, root: Path, runner: Runner) -> None:
        self._root = root
        self._runner = runner
        self._starting = asyncio.Lock()
        self._namespace: NetworkNamespace | None = None
        self._on_node: socket.socket | None = None
        self._fault: str | None = None
        self._hosts: dict[str, list[HostPattern]] = {}
        self._refusals = WeakValueDictionary[str, _Refusals]()
        self._proxy: HttpProxy | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._withheld = dict.fromkeys(filter(_SITE_PROXY_VARIABLE.fullmatch, os.environ))

    async def for_command(self, hosts: Collection[str], *, on_node: bool = False) -> CommandNetwork:
        """Return the way into the network for a command that may reach these hosts.

        One that stays `on_node`, outside the namespace, finds the proxy on the node's loopback.
        """
        if on_node:
            return self._with_proxy(hosts, self._listen_on_node(), ())
        if (namespace := await self.start()) is None:
            refusal = (
                f"No host can be reached from the sandbox on this machine, because {self._fault}. "
                'A command that needs one can ask for options={"unsandboxed":true}.'
            )
            return CommandNetwork((), self._withheld, [refusal] if hosts else [])
        return self._with_proxy(hosts, namespace.listener, namespace.prefix)

    def _with_proxy(
        self, hosts: Collection[str], listener: socket.socket, prefix: Sequence[str]
    ) -> CommandNetwork:
        allowed = valid_hosts(hosts)
        known = (password for password, each in self._hosts.items() if each == allowed)
        user, password = new_id(), next(known, None) or new_id(26)
        self._hosts[password] = allowed
        refusals = self._refusals[user] = _Refusals()
        variables = _proxy_variables(listener.getsockname()[1], f"{user}:{password}", allowed)
        return CommandNetwork(prefix, {**self._withheld, **variables}, refusals)

    async def aclose(self) -> None:
        """Stop the proxy, and let the namespace go."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._namespace:
            self._namespace.close()
            self._namespace = None
        if self._on_node:
            self._on_node.close()

    def _listen_on_node(self) -> socket.socket:
        if self._on_node is None:
            self._on_node = socket.create_server(("127.0.0.1", 0), backlog=1024)
            self._on_node.setblocking(False)
            self._keep(asyncio.create_task(self._accept(self._on_node)))
        return self._on_node

    @property
    def was_started(self) -> bool:
        return self._namespace is not None or self._fault is not None

    async def start(self) -> NetworkNamespace | None:
        """Return the namespace, which is made the first time, unless that has failed."""
        async with self._starting:
            if not self.was_started:
                try:
                    self._namespace = await create_namespace(self._root, self._runner)
                except OSError as error:
                    self._fault = describe_error(error) or "its network took too long to set up"
                else:
                    self._keep(asyncio.create_task(self._accept(self._namespace.listener)))
        return self._namespace

    async def _accept(self, listener: socket.socket) -> None:
        """Serve connections. Those over the limit wait in the kernel's queue."""
        slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        while await slots.acquire():
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # out of descriptors, for now
                slots.release()
                await asyncio.sleep(0.1)
            else:
                self._serve(connection).add_done_callback(lambda _: slots.release())

    def _serve(self, connection: socket.socket) -> asyncio.Task[None]:
        from quire.workspace.sandbox.proxy import HttpProxy

        self._proxy = self._proxy or HttpProxy(self._hosts, self._refusals)
        task = asyncio.create_task(self._proxy.serve(connection))
        task.add_done_callback(lambda _: connection.close())  # it may be cancelled unstarted
        self._keep(task)
        return task

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _proxy_variables(port: int, login: str, allowed: Sequence[HostPattern]) -> dict[str, str]:
    # A name for this machine means the private loopback, unless the user has allowed that name.
    named = {host.name for host in allowed}
    own = (*_OWN_NAMES, socket.gethostname().lower())
    direct = ",".join(name for name in own if name not in named)
    # Git would give the password to the user's credential helper, to be stored.
    no_helper = f"'credential.http://127.0.0.1:{port}.helper='"
    git_settings = f"{os.environ.get('GIT_CONFIG_PARAMETERS', '')} {no_helper}".lstrip()
    return {
        **dict.fromkeys(_PROXY_VARIABLES, f"http://{login}@127.0.0.1:{port}"),
        "no_proxy": direct,
        "NO_PROXY": direct,
        "NODE_USE_ENV_PROXY": "1",
        "GIT_CONFIG_PARAMETERS": git_settings,
    }
