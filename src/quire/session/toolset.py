"""The tools of one session."""

from collections.abc import Sequence
from functools import partial

from quire.agent.inbox import Inbox
from quire.agent.prompt_size import offered_tools
from quire.agent.tool_environment import ToolEnvironment
from quire.agent.turn_config import Toolset, TurnConfig
from quire.agent.verification import TURN_START, VerificationTracker
from quire.core.tool import Tool
from quire.tools.artifact import artifact
from quire.tools.ask_user import ask_user_tool
from quire.tools.bash import bash_tool
from quire.tools.credential_present import credential_present
from quire.tools.edit import edit
from quire.tools.find import find
from quire.tools.git import git
from quire.tools.grep import grep
from quire.tools.jobs import jobs_tool
from quire.tools.ls import ls
from quire.tools.read import read
from quire.tools.verify import verify_tool
from quire.tools.web_fetch import web_fetch_tool
from quire.tools.write import write
from quire.workspace.jobs import Jobs


def toolset_for(
    setup: TurnConfig,
    *,
    tool_env: ToolEnvironment,
    jobs: Jobs,
    finish: VerificationTracker,
    inbox: Inbox,
    context: Tool,
    own: Sequence[Tool],
    more: Sequence[Tool],
) -> Toolset:
    """One of the caller's `own` tools takes the place of a built-in one of its name."""
    settings = setup.configuration.settings
    changed = partial(finish.changed, TURN_START)
    bash = bash_tool(jobs, lambda: finish.named_command())
    tools = [read, write, edit, bash, context, grep, find, ls, git, jobs_tool(jobs)]
    files, node = (lambda: tool_env.safety_rules.files), settings.fleet.checks_node
    tools.append(verify_tool(tool_env.root, files, tool_env.contract, changed, node))
    if settings.web.enabled:
        tools.append(web_fetch_tool(settings.web.allow_private))
    tools += [credential_present, artifact, *more]
    if inbox.attended:
        tools.append(ask_user_tool(inbox.answers))
    every = {tool.name: tool for tool in (*tools, *own)}
    return Toolset(every, offered_tools(every, [tool.name for tool in own], setup.model.info))
