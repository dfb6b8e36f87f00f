"""A transport that starts workers behind a prefix command, such as `nice` or `apptainer exec`.

Copy this file to `quire/dispatch/transports/prefix.py`, declare a node, and run `quire doctor`:

    fleet:
      nodes:
        - id: container
          transport: prefix
          options:
            command: [apptainer, exec, solver.sif]
"""

from typing import Annotated

from msgspec import Meta

from quire.core.process import Launch
from quire.dispatch.transports import Transport
from quire.settings.schema import Section


class PrefixOptions(Section, frozen=True):
    """The `options` of a node that uses this transport."""

    command: Annotated[list[str], Meta(min_length=1)]


class PrefixTransport(Transport):
    """Runs the worker's script behind a command, which must pass on the standard streams."""

    options_type = PrefixOptions
    options: PrefixOptions

    def launch(self, script: str) -> Launch:
        return Launch([*self.options.command, "sh", "-c", script], self.root)
