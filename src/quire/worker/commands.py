"""The worker that runs commands on a node, with no model."""

from pathlib import Path

from quire.core.process import Launch
from quire.dispatch import protocol
from quire.worker.confined import open_confined
from quire.worker.service import Service, send_output


class CommandService(Service):
    """Runs one command in the node's sandbox."""

    def __init__(self, command: protocol.Command, digest: str) -> None:
        super().__init__(digest)
        self._command = command

    async def work(self) -> None:
        command = self._command
        async with open_confined(command) as runner:
            await self.attest(sandbox=runner.sandbox_name)
            launch = Launch(command.argv, Path(command.cwd), env=command.env)
            status = await runner.run(launch, lambda data: send_output(protocol.Printed(data)))
        send_output(protocol.Exited(status))
