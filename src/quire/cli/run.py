"""`quire run`."""

import asyncio
import math
import os
import sys
from pathlib import Path
from typing import Any, get_args

import click

from quire.cli.completion import complete_session, complete_target
from quire.cli.gc_pause import pause_gc
from quire.cli.options import EXISTING_FILE, add_dir_option, combine_options, session_options
from quire.core.effects import Autonomy
from quire.core.errors import UsageError
from quire.core.model import ThinkingLevel
from quire.core.text import MB, format_size
from quire.dispatch.request import ToolProfile, WorkerTask

MAX_PIPED_TASK = 16 * MB

_KV_CACHE_MODES = ("f16", "f32", "none", "false", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
_SAMPLING = {
    "temperature": click.FloatRange(min=0),
    "top_p": click.FloatRange(0, 1),
    "top_k": click.IntRange(min=-1),
    "min_p": click.FloatRange(0, 1),
    "presence_penalty": click.FloatRange(-2, 2),
    "frequency_penalty": click.FloatRange(-2, 2),
    "repeat_penalty": click.FloatRange(min=0),
}
_sampling_options = combine_options(
    *(click.option(f"--{n.replace('_', '-')}", type=t, metavar="N") for n, t in _SAMPLING.items())
)
_WORKER_ONLY_FLAGS = ("agent_profile", "agent_runtime", "tool_profile", "require", "node")
_SESSION_ONLY_FLAGS = (
    "session",
    "newest",
    "steer_channel",
    "skills",
    "no_skills",
    "max_context_tokens",
    "kv_cache_mode",
    *_SAMPLING,
)


def _one_of(choices: tuple[str, ...]) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


@click.command()
@click.argument("words", metavar="[@FILE]... [TASK]...", nargs=-1)
@click.option(
    "--target",
    metavar="ID",
    shell_complete=complete_target,
    help="A target from the settings, or `embedded`.",
)
@click.option("--model", metavar="NAME", help="A model on the target; for `embedded`, a GGUF too.")
@click.option("--thinking", type=_one_of(get_args(ThinkingLevel)), help="How hard to reason.")
@click.option("--autonomy", type=_one_of(get_args(Autonomy)), help="How much runs unasked.")
@click.option(
    "--session", metavar="ID", shell_complete=complete_session, help="Go on with this session."
)
@click.option("--continue", "newest", is_flag=True, help="Go on with the newest session here.")
@click.option("--json", "as_json", is_flag=True, help="Print events as JSON lines.")
@click.option("--json-events", type=_one_of(("full", "terminal")), help="Which; implies --json.")
@click.option(
    "--steer-channel",
    type=EXISTING_FILE,
    help="A named pipe or a growing file. Each new line steers the run.",
)
@click.option(
    "--max-context-tokens", type=click.IntRange(min=512), metavar="N", help="The model's window."
)
@click.option(
    "--kv-cache-mode",
    type=_one_of(_KV_CACHE_MODES),
    metavar="MODE",
    help="The embedded model's cache type, such as f16 or q8_0.",
)
@click.option("--api-key", metavar="KEY", help="Use this key for the target, for this run only.")
@click.option("-nc", "--no-context-files", is_flag=True, help="Read no handbook, rule or profile.")
@click.option("--agent", metavar="ID", help="Have this worker do it. `quire agents` lists them.")
@click.option("--agent-profile", metavar="NAME", help="The worker's route, from the settings.")
@click.option("--node", metavar="ID", help="Run the worker on this node of fleet.nodes.")
@click.option("--agent-runtime", metavar="NAME", help="Choose a worker's route of this runtime.")
@click.option("--tool-profile", type=_one_of(get_args(ToolProfile)), help="Narrow its tools.")
@click.option("--require", metavar="CAPABILITY", multiple=True, help="What its route must have.")
@click.option("--no-skills", is_flag=True, help="Use no skill but those.")
@click.option("--skill", "skills", metavar="PATH", multiple=True, help="Also use it.")
@add_dir_option
@_sampling_options
@click.pass_context
def run(ctx: click.Context, /, words: tuple[str, ...], **flags: Any) -> None:
    """Do one task without asking anything, and print the answer.

    @FILE attaches text or an image. With no TASK, it is read from standard input. A call that
    would need approval is denied and reported. The exit status is 0 when the model has
    answered, 1 when the run failed or was stopped, and 2 for a mistake in the command.

    \b
    Examples:
      quire run --autonomy full-auto "Make test_poisson pass"
      quire run --continue @build.log "Now fix this error"
    """
    with pause_gc():
        from quire.cli.headless import run_headless

    if flags["session"] is not None and flags["newest"]:
        raise UsageError("Give --session or --continue, not both.")
    if flags["session"] == "":
        raise UsageError("--session is empty. `quire session list` shows the ids.")
    sampling = {name: flags[name] for name in _SAMPLING if flags[name] is not None}
    if not all(map(math.isfinite, sampling.values())):
        raise UsageError("A sampling flag needs a finite number.")
    text, files = _parse_task(words)
    global_flags = ctx.find_root().params
    for name in ("skills", "add_dirs"):
        flags[name] = (*global_flags[name], *flags[name])
    for name in ("api_key", "no_context_files", "no_skills"):
        if flags[name] in (None, False):
            flags[name] = global_flags[name]
    options = {
        **{name: flags[name] for name in ("target", "model", "thinking", "autonomy")},
        "resume": flags["session"] or flags["newest"],
        "window": flags["max_context_tokens"],
        "kv_cache": flags["kv_cache_mode"],
        "sampling": sampling,
        **session_options(flags),
    }
    json_events = flags["json_events"] or ("full" if flags["as_json"] else None)
    _check_agent_flags(ctx, flags, files)
    if flags["agent"] is not None:
        from quire.cli.delegated import run_delegated

        ctx.exit(asyncio.run(run_delegated(_worker_task(text, flags), options, json_events)))
    ctx.exit(asyncio.run(run_headless(text, files, options, json_events, flags["steer_channel"])))


def _check_agent_flags(ctx: click.Context, flags: dict[str, Any], files: list[Path]) -> None:
    """Refuse the flags that need --agent without it, and those that do not go with it."""
    has_agent = flags["agent"] is not None
    for option in ctx.command.params:
        value = flags.get(option.name or "")
        is_given = not (value is None or value is False or value == ())
        if is_given and option.name in (_SESSION_ONLY_FLAGS if has_agent else _WORKER_ONLY_FLAGS):
            how = "does not go with" if has_agent else "needs"
            raise UsageError(f"{option.opts[0]} {how} --agent.")
    if has_agent and files:
        raise UsageError("A worker takes no attachment. Name the file in the task instead.")


def _worker_task(text: str, flags: dict[str, Any]) -> WorkerTask:
    return WorkerTask(
        task=text,
        agent=flags["agent"],
        tool_profile=flags["tool_profile"],
        target=flags["target"],
        model=flags["model"],
        thinking_level=flags["thinking"],
        profile=flags["agent_profile"],
        runtime=flags["agent_runtime"],
        requires=flags["require"],
        node=flags["node"],
    )


def _parse_task(words: tuple[str, ...]) -> tuple[str, list[Path]]:
    """Split the words into the task and its attachments. A task may itself start with `@`."""
    files: list[Path] = []
    text: list[str] = []
    for word in words:
        path = Path(word[1:]).expanduser() if word.startswith("@~/") else Path(word[1:])
        if not word.startswith("@") or (len(word.split()) > 1 and not _exists(path)):
            text.append(word)
        elif _exists(path):
            files.append(path)
        else:
            raise UsageError(f"Cannot attach {path}: there is no such file.")
    task = " ".join(text) if text else _read_piped_task()
    if not task.strip():
        raise UsageError('The task is empty. Give one, as in: quire run "Explain this project"')
    return task.strip(), files


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long)


def _read_piped_task() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read(MAX_PIPED_TASK + 1)
    if len(data) > MAX_PIPED_TASK:
        raise UsageError(
            f"The piped task is over {format_size(MAX_PIPED_TASK)}. Name a file instead."
        )
    return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
