"""`quire skills`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quire.cli.environment import env
from quire.cli.options import scope_option, trust_advice
from quire.cli.output import json_option, show, show_error, show_json, show_table
from quire.core.errors import QuireError, UsageError
from quire.core.text import format_table, one_line
from quire.extensions import skill_installer
from quire.extensions.packages import Scope, scope_folder
from quire.extensions.skills import (
    Skill,
    find_skills,
    get_skill,
    read_skill,
    skill_file,
    skill_files,
)

if TYPE_CHECKING:
    from quire.evals.skill_trials import Scenario, Score

_UNMEASURED_STATUS = 3
_force_option = click.option(
    "--force", is_flag=True, help="Replace it, even if you have changed it."
)


@click.group()
def skills() -> None:
    """Find, check and install skills: instructions that the model loads when a task calls for them.

    \b
    Example:
      quire skills list
    """


@skills.command("list")
@click.option("--all", "everything", is_flag=True, help="Include those only in the index.")
@json_option
def list_(everything: bool, as_json: bool) -> None:
    """List the skills that a session here would find.

    \b
    Example:
      quire skills list --json
    """
    _show_skills(_skill_rows(with_index=everything), as_json)


@skills.command()
@click.argument("words", nargs=-1, required=True)
@json_option
def search(words: tuple[str, ...], as_json: bool) -> None:
    """Find skills, installed or in the index, by their names and descriptions.

    \b
    Example:
      quire skills search slurm
    """
    wanted = " ".join(words).lower().split()

    def fits(row: dict[str, Any]) -> bool:
        return all(word in f"{row['name']} {row['description']}".lower() for word in wanted)

    _show_skills(list(filter(fits, _skill_rows(with_index=True))), as_json)


@skills.command()
@click.argument("name")
@json_option
def inspect(name: str, as_json: bool) -> None:
    """Show a skill, by its name or its path: where it is from, its limits, digest and text.

    \b
    Example:
      quire skills inspect slurm-jobs
    """
    skill = _find_skill(name)
    stamp = skill_installer.read_install_record(skill.path.parent)
    digest = skill_installer.hash_skill(skill.path.parent)
    facts = _skill_row(skill) | {
        "allowedTools": list(skill.allowed),
        "disallowedTools": list(skill.denied),
        "source": stamp and stamp.source,
        "sha256": digest,
        "drifted": bool(stamp and stamp.sha256 != digest),
    }
    if as_json:
        return show_json(facts | {"body": skill.body})
    rows = [[key, " ".join(v) if isinstance(v, list) else str(v)] for key, v in facts.items() if v]
    return show(f"{format_table(rows)}\n\n{skill.body}")


@skills.command()
@click.argument("path", required=False, type=click.Path(exists=True, path_type=Path))
@json_option
def validate(path: Path | None, as_json: bool) -> None:
    """Check a skill, a folder of them, or all. The status is 1 if one cannot be used.

    \b
    Example:
      quire skills validate .quire/skills
    """
    folders = (
        [path] if path else [place.path for place in env.resource_folders().find_folders("skills")]
    )
    files = [f for each in folders for f in ([each] if skill_file(each) else skill_files(each))]
    checked = list(map(_check_skill, files or [*filter(None, [path])]))
    if as_json:
        show_json({"skills": checked})
    else:
        rows = [["ok" if c["ok"] else "invalid", c["path"], "; ".join(c["notes"])] for c in checked]
        show(format_table(rows) if rows else "There are no skills of yours to check.")
    env.exit(not all(each["ok"] for each in checked))


@skills.command()
@click.argument("source")
@scope_option("user")
@click.option("--name", help="Install it under this name.")
@click.option("--sha256", "pin", metavar="DIGEST", help="Install it only if it has this digest.")
@_force_option
def install(source: str, scope: Scope, name: str | None, pin: str | None, force: bool) -> None:
    """Install a skill from a path, a git URL or the index.

    \b
    Example:
      quire skills install https://git.example.org/lab/skills.git#v2:petsc
    """
    places = env.resource_folders()
    destination = scope_folder(places.paths, places.root, scope) / "skills"
    skill = env.run_with_processes(
        lambda run: skill_installer.install(
            places.paths, run, source, destination, name=name, pin=pin, force=force
        )
    )
    digest = skill_installer.hash_skill(skill.path.parent)
    show(f"Installed {skill.name} in {skill.path.parent}, sha256 {digest}.{trust_advice(scope)}")


@skills.command()
@click.argument("name", required=False)
@click.option("--all", "everything", is_flag=True, help="Each that Quire installed.")
@_force_option
def update(name: str | None, everything: bool, force: bool) -> None:
    """Install a skill again from where it came from.

    \b
    Example:
      quire skills update --all
    """
    if bool(name) == everything:
        raise UsageError("Give a skill's name, or --all.")
    places = env.resource_folders()
    failed = False
    found = find_skills(places)
    stamped = [
        each for each in found.values() if skill_installer.read_install_record(each.path.parent)
    ]
    for skill in [get_skill(found, name)] if name else stamped:
        try:
            changed = env.run_with_processes(
                partial(skill_installer.update, places.paths, skill.path.parent, force)
            )
            outcome = f"is updated.{trust_advice(skill.origin)}" if changed else "is up to date."
            show(f"{skill.name} {outcome}")
        except QuireError as error:
            show_error(str(error))
            failed = True
    if everything and not stamped:
        show("Quire has installed no skill.")
    env.exit(failed)


@skills.command("eval")
@click.argument("name", metavar="SKILL")
@click.option("--scenario", "only", multiple=True, metavar="ID", help="Run just this one.")
@click.option("--target", metavar="ID", help="For the agent and for the judge.")
@click.option("--model", metavar="NAME", help="A model on the target.")
@click.option(
    "--workspace",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Work on copies of this folder.",
)
@click.option("--timeout", type=click.IntRange(1, 86_400), default=600, metavar="SECONDS")
@click.option("--trust-fixtures", is_flag=True, help="Run the scenarios' shell blocks, as you.")
@click.option("--allow-network", is_flag=True, help="Give the agent its web tool.")
@json_option
def eval_(name: str, as_json: bool, **flags: Any) -> None:
    """Run the scenarios of a skill's evals.md with it and without, and have the model judge both.

    The status is 0 if all is as expected with the skill, 1 if not, and 3 if that is unmeasured.

    \b
    Example:
      quire skills eval slurm-jobs --target lab
    """
    from quire.evals.skill_trials import Score, read_scenarios

    skill = _find_skill(name)
    scenarios = read_scenarios(skill, flags["only"])
    usable = [each for each in scenarios if flags["trust_fixtures"] or not each.fixture]
    scores = _run_scenarios(skill, usable, flags) if usable else []
    why = "It has a fixture, which runs only with --trust-fixtures."
    scores += (Score(each, note=why) for each in scenarios if each not in usable)
    if as_json:
        show_json({"skill": skill.name, "scenarios": scores})
    else:
        show(format_table([["SCENARIO", "WITHOUT", "WITH", ""], *map(_score_row, scores)]))
    is_failed = any(not all(each.with_skill or ()) for each in scores)
    env.exit(1 if is_failed else (_UNMEASURED_STATUS if any(each.note for each in scores) else 0))


def _skill_row(skill: Skill) -> dict[str, Any]:
    return {
        "name": skill.name,
        "origin": skill.origin,
        "state": "untrusted"
        if skill.untrusted_reason
        else "manual"
        if skill.is_manual
        else "ready",
        "description": skill.description,
        "path": str(skill.path),
    }


def _skill_rows(*, with_index: bool) -> list[dict[str, Any]]:
    places = env.resource_folders()
    found = find_skills(places)
    listed = (
        (e for e in skill_installer.read_index(places.paths) if e.name not in found)
        if with_index
        else ()
    )
    absent = {"origin": "index", "state": "available", "path": None}
    return [
        *map(_skill_row, found.values()),
        *({"name": each.name, "description": each.description} | absent for each in listed),
    ]


def _show_skills(rows: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return show_json({"skills": rows})
    cells = [[r["name"], r["origin"], r["state"], one_line(r["description"], 80)] for r in rows]
    return show_table(["SKILL", "FROM", "STATE", "DESCRIPTION"], cells, empty="None fits.")


def _check_skill(path: Path) -> dict[str, Any]:
    try:
        return {"path": str(path), "ok": True, "notes": read_skill(path).format_warnings}
    except UsageError as error:
        return {"path": str(path), "ok": False, "notes": [str(error)]}


def _find_skill(name: str) -> Skill:
    """Find a skill by its path or its name."""
    if "/" in name or name.endswith(".md") or name == ".":
        return read_skill(Path(name))
    return get_skill(find_skills(env.resource_folders()), name)


def _run_scenarios(
    skill: Skill, scenarios: "list[Scenario]", flags: dict[str, Any]
) -> "list[Score]":
    from tempfile import TemporaryDirectory

    from quire.cli.eval_run import run_suite
    from quire.evals import planning, skill_trials

    with TemporaryDirectory() as empty:
        folder = flags["workspace"] or Path(empty)
        network = flags["allow_network"]
        suite = skill_trials.trial_suite(
            skill, scenarios, folder, flags["timeout"], network=network
        )
        environment = planning.eval_environment(suite)
        aimed = planning.resolve_targets(
            suite, environment.settings, [flags["target"]], [flags["model"]]
        )
        try:
            results = run_suite(aimed, environment).results
            return env.run_with_processes(
                lambda runner: skill_trials.judge_trials(scenarios, results, environment, runner)
            )
        except QuireError as error:
            return [skill_trials.Score(each, note=str(error)) for each in scenarios]


def _score_row(score: "Score") -> list[str]:
    sides = score.without_skill, score.with_skill
    counts = ("unmeasured" if each is None else f"{sum(each)}/{len(each)}" for each in sides)
    verdicts = zip(score.scenario.expected, score.with_skill or (), strict=False)
    missed = "; ".join(text for text, is_met in verdicts if not is_met)
    name = f"{score.scenario.id} {score.scenario.title}"
    return [name, *counts, score.note or (f"Not met: {missed}" if missed else "")]
