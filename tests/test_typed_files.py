"""Each file that people type: as editors save it, and too large to be read."""

import json
import re

import pytest

from quire.core.errors import UsageError
from quire.dispatch.recipes import read_recipe
from quire.evals.suite import read_suite
from quire.extensions.archives import MAX_BYTES, read_archive
from quire.extensions.hooks import load_hooks
from quire.extensions.mcp_config import load_servers
from quire.extensions.resources import ResourceFolders
from quire.extensions.skill_installer import read_index
from quire.extensions.skills import read_skill
from quire.handbook.files import read_page
from quire.handbook.rules import profile_text, read_rules
from quire.project.validation.contract import load_contract
from quire.session.toolset import tool_capabilities
from quire.settings.credentials import load_keys
from quire.settings.layers import read_settings
from quire.settings.paths import Paths
from quire.settings.safety_file import load_safety_files
from quire.settings.schema import Settings
from quire.workflows.contract import read_contract
from quire.workflows.registry import read_registry


def places(path):
    def warn(text):
        raise UsageError(text)

    return ResourceFolders(Paths.from_environment(), path.parent / "elsewhere", Settings(), warn)


YAML = {
    "settings.yaml": (read_settings, "autonomy: suggest\nretry:\n  baseDelayMs: 5\n"),
    "units.md": (
        lambda path: read_recipe(path, "user", tool_capabilities(print)),
        "---\ndescription: Checks µm.\ntools: [read]\n---\nCheck.\nReport.\n",
    ),
    "retune.md": (
        read_contract,
        "---\nversion: 4\nname: retune\nmaxWorkers: 1\nonFailure: stop\nsteps:\n"
        "  - {id: look, agent: scout, scope: readonly, dependencies: []}\n---\nLook.\nReport.\n",
    ),
    ".quire/fleets/commands.yaml": (
        lambda path: read_registry(path.parents[2]),
        "commands:\n  test:\n    argv: [make, µ]\n",
    ),
    "suite.yaml": (
        lambda path: read_suite(str(path)).tasks,
        "version: 2\nsuite: {id: mesh}\ntasks:\n  - id: a\n    timeoutMs: 1000\n"
        "    workspace: {kind: temp-copy, path: .}\n    runner: {kind: quire-run, prompt: Go.}\n"
        "    verify: {commands: [make]}\n",
    ),
    "mesh/SKILL.md": (
        lambda path: ((skill := read_skill(path)).description, skill.body),
        "---\nname: mesh\ndescription: Refine to 1 µm.\n---\nHalve it.\nReport.\n",
    ),
    "hooks.yaml": (
        lambda path: load_hooks(places(path)),
        "- id: note\n  on: turn_start\n  kind: prompt\n  message: Mind the µm.\n",
    ),
}
FILES = YAML | {
    "mcp.json": (
        lambda path: load_servers(places(path)),
        '{\n"mcpServers": {"papers": {"command": "µ"}}\n}\n',
    ),
    "AGENTS.md": (read_page, "# Handbook\n\nMeasure in µm.\n"),
    "safety.yaml": (
        lambda path: load_safety_files(Paths.from_environment(), path.parent)[0].rules.deny,
        "version: 1\ndeny:\n  - make µ\n",
    ),
    "validation.yaml": (load_contract, "task: µm\nvalidators:\n  - make\n"),
    "profile.yaml": (
        lambda path: profile_text([path], pytest.fail),
        "responsePosture: concise\nlocalOnlyPaths:\n  - µ/\n",
    ),
    "rules/units.md": (
        lambda path: list(read_rules(path.parent, pytest.fail)),
        "---\npaths: ['*.f90']\n---\nUse µm.\nAlways.\n",
    ),
    "credentials.yaml": (
        lambda _: load_keys(Paths.from_environment()),
        "version: 1\nkeys:\n  lab: made-up\n",
    ),
    "skill-marketplace.json": (
        lambda _: read_index(Paths.from_environment()),
        '{\n"skills": [{"name": "mesh", "sourceUrl": "µ", "sha256": "00"}]\n}\n',
    ),
    "archive.json": (read_archive, None),
}


@pytest.fixture
def read(rig):
    def read(name, text):
        path = rig.settings_file.parent / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return FILES[name][0](path)

    return read


@pytest.mark.parametrize("name", [name for name, (_, sample) in FILES.items() if sample])
def test_how_a_file_was_saved_does_not_matter(read, name):
    sample = FILES[name][1]
    assert (clean := read(name, sample))
    windows = "\ufeff" + sample.replace("\n", "\r\n")
    mixed = sample.replace("\n", "\r\n", 2)
    for saved in (windows, mixed, sample.replace("\n", "\r"), sample.rstrip(), f"{sample} \n\n"):
        assert read(name, saved) == clean


@pytest.mark.parametrize("pin", ["SHA256", "Sha-256", "sha_256"])
def test_an_index_keeps_its_pin_however_the_keys_are_spelt(read, pin):
    name = "skill-marketplace.json"
    index = {"Skills": [{"Name": "mesh", "sourceURL": "µ", pin: "00", "category": "grids"}]}
    assert read(name, json.dumps(index)) == read(name, FILES[name][1])


def test_faulty_credentials_are_located_but_not_quoted(read):
    with pytest.raises(UsageError, match="cannot be read at line 3") as caught:
        read("credentials.yaml", "version: 1\nkeys:\n  lab: *made-up-value\n")
    assert "made-up-value" not in str(caught.value)


def multiplied(form):
    levels = (f"a{n + 1}:\n  &a{n + 1} {form % (f'*a{n},' * 9)}\n" for n in range(11))
    return "a0:\n  &a0 {k: 1}\n" + "".join(levels)


EXCESSES = {
    "aliases": multiplied("[%s]"),
    "nesting": "a:\n  " + "- " * 10_000 + "x\n",
    "size": "a:\n" + "  - x\n" * 200_000,
}


@pytest.mark.parametrize("excess", EXCESSES)
@pytest.mark.parametrize("name", YAML)
def test_yaml_beyond_a_limit_is_refused_with_that_limit(read, name, excess):
    text = f"---\n{EXCESSES[excess]}---\nBody\n" if name.endswith(".md") else EXCESSES[excess]
    with pytest.raises(UsageError, match=rf"{re.escape(name)} .*\d+[KM]B"):
        read(name, text)


@pytest.mark.parametrize("name", ["mcp.json", "archive.json"])
def test_json_that_is_nested_too_deeply_is_refused(read, name):
    with pytest.raises(UsageError, match=name):
        read(name, '{"a":' * 10_000 + "1" + "}" * 10_000)


def test_an_archive_beyond_its_limit_is_not_read(tmp_path):
    with (path := tmp_path / "archive.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(UsageError, match="over 100MB"):
        read_archive(path)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(multiplied("{<<: [%s]}"), id="merges"),
        pytest.param(f"scope: &a [{'*a, ' * 9}]", id="a circle"),
        pytest.param(f"scope: [&a {'x' * 100_000}{', *a' * 200}]", id="a long text, repeated"),
    ],
)
def test_aliases_cannot_multiply_a_document(read, text):
    with pytest.raises(UsageError, match="too large"):
        read("settings.yaml", text)


@pytest.mark.parametrize(
    "text",
    [
        *("a: !!bool x", 'a: !!int ""', 'a: "\\UFFFFFFFF"', "%YAML 1.3\n---\na: 1"),
        "a: !!omap [{b: 1}, {b: 2}]",
    ],
)
def test_what_the_yaml_library_trips_over_is_named(read, text):
    with pytest.raises(UsageError, match="not valid YAML"):
        read("settings.yaml", text)


def test_a_large_list_of_servers_is_refused(read):
    with pytest.raises(UsageError, match="1MB"):
        read("mcp.json", json.dumps({"mcpServers": {}, "a": [{}] * 300_000}))


def test_an_archives_manifest_is_not_built(read):
    label = {"kind": "quire-share-archive", "formatVersion": 1, "files": []}
    archive = read("archive.json", json.dumps(label | {"manifest": {"a": [{}] * 1_000}}))
    assert "{}, {}" not in repr(archive)


def test_an_anchor_may_be_used_again(read, recwarn):
    values = read("settings.yaml", "retry: {baseDelayMs: &n 1, maxDelayMs: &n 2, maxRetries: *n}")
    assert (values["retry"]["maxRetries"], recwarn.list) == (2, [])
