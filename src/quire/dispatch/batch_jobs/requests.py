"""The model's commands for nodes: what the user is asked, and what is submitted."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from msgspec.structs import replace

from quire.agent.services import SessionServices
from quire.core.effects import Runs
from quire.core.errors import QuireError, ToolError
from quire.core.process import Launch
from quire.core.text import format_list
from quire.dispatch.batch_jobs.plugin import BatchJobsPlugin
from quire.dispatch.nodes import NodePool, find_node, has_queue, last_preflight
from quire.dispatch.transports import open_transport
from quire.settings.schema import Node
from quire.workspace.files import resolve
from quire.workspace.jobs import Job
from quire.workspace.tool_helpers import require_folder


def _takes_batch_jobs(services: SessionServices, node: Node) -> bool:
    """Tell whether a background command is a batch job. A worker's must end with the worker."""
    return has_queue(node) and services.find_plugin(BatchJobsPlugin) is not None


def place_on_node(
    services: SessionServices, run: Runs, name: str, outputs: Sequence[str], *, background: bool
) -> Runs:
    """Return a command's effect on a node, or raise `ToolError` if it cannot run there."""
    project = services.tool_env.project
    try:
        node = NodePool(services.paths, project).require_online(services.settings.fleet, name)
        assert node
        transport = open_transport(node, services.root, services.tool_env.runner)
        asked = transport.job_request() if transport.scheduler else None
    except QuireError as error:
        raise ToolError(str(error)) from None
    _require_fit(services, run, node, outputs)
    is_batch = background and _takes_batch_jobs(services, node)
    request = f"{'a batch job' if is_batch else 'a command'} on {node.id}"
    facts: list[str] = []
    if asked:
        hours = asked.core_hours
        cost = f"at most {round(hours, 2):,g} core-hours" if hours else "no known limit to its cost"
        facts += asked.resources, cost
    if outputs and node.workdir:
        facts.append(f"bringing back {format_list(outputs, 10)}")
    checked = last_preflight(services.paths, project, node)
    sandbox = services.settings.sandbox
    is_wanted = sandbox.backend in ("auto", "bubblewrap") and not sandbox.network
    has_sandbox = is_wanted and checked is not None and checked.sandbox == "bubblewrap"
    return replace(
        run,
        node=node.id,
        outputs=tuple(outputs),
        request=f"{request} ({'; '.join(facts)})" if facts else request,
        needs_bubblewrap=is_batch and has_sandbox,
    )


async def submit_if_batch_job(services: SessionServices, run: Runs, launch: Launch) -> Job | None:
    """Submit an approved background command, if its node takes batch jobs."""
    node = find_node(services.settings.fleet, run.node or "")
    if not (node and _takes_batch_jobs(services, node)):
        return None
    if services.redact_afresh(run.command) != run.command:
        raise ToolError(
            "No job was submitted: the command holds a secret, which the scheduler would store. "
            "The user can provide it on the node."
        )
    assert services.tool_env.remote
    call = services.tool_env.remote.call
    if run.needs_bubblewrap:
        sandbox = replace(call.settings.sandbox, backend="bubblewrap")
        call = replace(call, settings=replace(call.settings, sandbox=sandbox))
    return await services.plugin(BatchJobsPlugin).follower.submit(node, call, launch, run.outputs)


def _require_fit(services: SessionServices, run: Runs, node: Node, outputs: Sequence[str]) -> None:
    if run.unsandboxed:
        raise ToolError(
            "A command on a node cannot leave its sandbox. Ask for `folders` or `hosts`."
        )
    folder = resolve(services.root, run.path)
    if not node.workdir:
        require_folder(folder)
    elif not folder.is_relative_to(services.root):
        raise ToolError(f"{node.id} has only a copy of the project, so `cwd` must be inside it.")
    for glob in map(PurePosixPath, outputs if node.workdir else ()):
        if glob.is_absolute() or ".." in glob.parts:
            raise ToolError(
                f"`{glob}` in `outputs` must be relative to the project, and inside it."
            )
