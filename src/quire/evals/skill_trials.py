"""Skill trials: each scenario is run with the skill and without, and a model judges both."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from quire.agent.retries import reply_with_retries
from quire.core.errors import QuireError, UsageError
from quire.core.messages import Text, UserMessage
from quire.core.model import Model, Prompt, Request
from quire.core.process import Runner
from quire.core.records import Record
from quire.core.text import clip_line, did_you_mean
from quire.dispatch.briefs import quote_as_data
from quire.dispatch.connect import connect
from quire.evals import suite
from quire.evals.artifact import ItemResult
from quire.evals.item import EvalEnvironment
from quire.extensions.resources import read_markdown
from quire.extensions.skills import Skill
from quire.models.route import ModelChoice

_JUDGE_PROMPT = (
    "You judge a coding agent's work against numbered expectations. One is met only if the record "
    "shows it. Reply with only a JSON list that has true or false for each, in order."
)
_SECTION_LABEL = re.compile(r"(?im)^[ \t]*\**(setup|fixture|expected)\**:\**")


class Scenario(Record, frozen=True):
    """One scenario of a skill's `evals.md`: a prompt, its fixture and what is expected."""

    id: str
    title: str
    prompt: str
    fixture: str
    expected: list[str]


class Score(Record, frozen=True, omit_defaults=False):
    """A scenario's verdicts, one for each expectation. If a side has none, `note` says why."""

    scenario: Scenario
    without_skill: list[bool] | None = None
    with_skill: list[bool] | None = None
    note: str = ""


def read_scenarios(skill: Skill, only: Collection[str]) -> list[Scenario]:
    path = skill.path.with_name("evals.md")
    pieces = re.split(r"(?im)^## +(S\d+)\b[ \t:–—-]*(.*)$", read_markdown(path)[1])[1:]
    found = {}
    for name, title, body in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        labelled = _SECTION_LABEL.split(body)[1:]
        parts = dict(zip(map(str.lower, labelled[::2]), labelled[1::2], strict=True))
        bullets = re.split(r"(?m)^[-*+] +|^\d+\. +", "\n" + parts.get("expected", "").strip())[1:]
        fixture = re.sub(r"(?m)^[ \t]*```.*$", "", parts.get("fixture", "")).strip()
        if name.upper() in found or not (bullets and (prompt := parts.get("setup", "").strip())):
            raise UsageError(
                f"{path}: {name} needs an id of its own, `Setup:` and `Expected:` bullets."
            )
        expected = [" ".join(bullet.split()) for bullet in bullets]
        found[name.upper()] = Scenario(name.upper(), title.strip(), prompt, fixture, expected)
    if not found:
        raise UsageError(f"{path} has no scenario. Each starts with a line like `## S1 - Title`.")
    for name in (name for name in only if name.upper() not in found):
        raise UsageError(f"{path} has no scenario `{name}`. {did_you_mean(name, found)}")
    return [found[name] for name in dict.fromkeys(map(str.upper, only or found))]


def trial_suite(
    skill: Skill, scenarios: Sequence[Scenario], folder: Path, seconds: float, *, network: bool
) -> suite.Suite:
    """Return a suite that runs each scenario on a copy of `folder`, without the skill and with."""

    def pair(each: Scenario) -> Iterator[suite.SuiteTask]:
        workspace = suite.TaskWorkspace("temp-copy", ".", setup=[f"set -e\n{each.fixture}"])
        env = {} if network else {"QUIRE_NO_NETWORK_TOOLS": "1"}
        for side, prompt, flags in (
            ("without", each.prompt, []),
            ("with", f"/skill {skill.name} {each.prompt}", [f"--skill={skill.path.resolve()}"]),
        ):
            runner = suite.TaskRunner("quire-run", prompt, args=["--no-skills", *flags], env=env)
            yield suite.SuiteTask(
                f"{each.id}.{side}", workspace, runner, max(1, round(seconds * 1000))
            )

    tasks = [task for each in scenarios for task in pair(each)]
    return suite.Suite(f"skill {skill.name}", folder, tasks, is_trial=True)


async def judge_trials(
    scenarios: Sequence[Scenario],
    results: Sequence[ItemResult],
    eval_env: EvalEnvironment,
    runner: Runner,
) -> list[Score]:
    """Have the model score each scenario. It is not told which side it sees."""
    target = results[0].target
    scores = []
    choice = ModelChoice(target.id, target.model)
    async with connect(eval_env.settings, choice, eval_env.paths, runner, lambda _: None) as model:
        for scenario, *sides in zip(scenarios, results[::2], results[1::2], strict=True):
            verdicts = [await _verdicts(model, eval_env, scenario, side) for side in sides]
            without, with_it = (each if isinstance(each, list) else None for each in verdicts)
            note = next((each for each in verdicts if isinstance(each, str)), "")
            scores.append(Score(scenario, without, with_it, note))
    return scores


async def _verdicts(
    model: Model, eval_env: EvalEnvironment, scenario: Scenario, run: ItemResult
) -> list[bool] | str:
    """Return the verdicts, or why there are none."""
    if not run.passed:
        return f"{run.task_id} did not finish: {run.detail}"
    room = model.info.window
    parts = [
        quote_as_data("The task", clip_line(scenario.prompt, room // 2)),
        quote_as_data("The agent's calls and its answer", clip_line(run.artifacts["story"], room)),
        quote_as_data("Its patch", clip_line(run.artifacts["patch"] or "None.", room)),
        "\n".join(f"{number}. {text}" for number, text in enumerate(scenario.expected, start=1)),
    ]
    messages = [UserMessage((Text("\n\n".join(parts)),))]
    request = Request(
        Prompt(_JUDGE_PROMPT, ()),
        messages,
        min(room // 4, model.info.max_output),
        eval_env.paths.blobs,
    )
    try:
        reply = await reply_with_retries(model, request, eval_env.settings.retry, lambda _: None)
    except QuireError as error:
        return f"The judge failed: {error}"
    for listed in re.findall(r"\[[^\[\]]*\]", reply.text.lower())[-1:]:
        with suppress(ValueError):
            if len(found := msgspec.json.decode(listed, type=list[bool])) == len(scenario.expected):
                return found
    return "The judge gave no verdict for each expectation."
