"""The transport that runs a worker in a shell on this machine."""

from quire.core.process import Launch
from quire.dispatch.transports import Transport, WorkerExit


class LocalTransport(Transport):
    """Runs scripts with `sh`, and cancels a worker by killing its process group."""

    def launch(self, script: str) -> Launch:
        return Launch(("sh", "-c", script), self.root)

    async def cancel(self, end: WorkerExit) -> bool:
        if end.status is not None and not self.is_disconnect(end.status):
            return True
        group = end.process_group
        return group is not None and await self.run_script(kill_script(group, end.age))


def kill_script(group: int, age: float) -> str:
    """Return one line of shell that kills a worker's process group, or fails.

    In a container a worker's group may be 0 or 1. To `kill`, those mean its own group and every
    process of the user's. While a laptop sleeps, the number may pass to another program. So the
    group must have a leader that is at least of the worker's `age`.
    """
    is_old = f'[ "$(ps -o etimes= -p {group} 2>&1)" -ge {int(age) - 1} ] 2>/dev/null'
    return f"[ {group} -gt 1 ] && {is_old} && kill -s KILL -- -{group}"
