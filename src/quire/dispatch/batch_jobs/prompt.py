"""What the system prompt says of the user's nodes, if there are any."""

from contextlib import suppress
from pathlib import Path

from quire.core.errors import QuireError
from quire.core.process import Runner
from quire.dispatch.transports import open_transport
from quire.settings.schema import Fleet

_USE = 'The user has nodes, on which bash and verify run with options={"node":NAME}.'
_BATCH = (
    "On one with a scheduler, bash with background=true submits a batch job, which outlives this "
    "session: use that for long work, never sbatch. Start MPI programs in it with srun or mpirun. "
    "Jobs cost the user's allocation. You are told when one ends, so wait with jobs or end your "
    "turn, and do not poll."
)
_COPY = (
    "A node with its own copy gets the source files, so build there. Changes to them come back, "
    'and other files only if they fit options={"outputs":[GLOB]}.'
)


def describe_nodes(fleet: Fleet, runner: Runner) -> str:
    """Return the text for the system prompt."""
    lines = []
    advice = {_USE: True, _BATCH: False, _COPY: any(node.workdir for node in fleet.nodes)}
    for node in fleet.nodes:
        facts = ["its own copy" if node.workdir else "shared files", *node.labels]
        with suppress(QuireError):  # a faulty node says so when it is used
            transport = open_transport(node, Path("/"), runner)
            if transport.scheduler:
                facts.append(f"{transport.scheduler}, {transport.job_request().resources}")
                advice[_BATCH] = True
        lines.append(f"- {node.id}: {'; '.join(facts)}")
    return "\n".join([" ".join(text for text, applies in advice.items() if applies), *lines])
