"""Samples of the files that people type open, and what a newer Quire stored is left alone."""

import json
import shutil

import pytest
from support.folders import FIXTURES

from quire.core.errors import UsageError
from quire.dispatch.recipes import read_recipe
from quire.dispatch.records import load_batch
from quire.dispatch.slots import read_slot_table
from quire.evals.manifests import read_manifest
from quire.evals.suite import read_suite
from quire.extensions.hooks import load_hooks
from quire.extensions.mcp_config import load_servers
from quire.extensions.resources import ResourceFolders
from quire.handbook.rules import profile_text
from quire.handbook.wiki import FOLDER, Wiki
from quire.ledger.audit import parse_audit_records
from quire.memory.lessons import read_lessons
from quire.models.catalog import look_up_model
from quire.project.validation.contract import load_contract
from quire.receipts.keys import signing_key, trusted_signers
from quire.session.toolset import tool_capabilities
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.safety_file import load_safety_files
from quire.testing import ScriptedModel, say
from quire.workflows.contract import read_contract
from quire.workflows.registry import read_registry

NEWER = '{"version": 99, "shape": "unknown"}'
STORED = {
    "key": (lambda paths, _: paths.signing_key, lambda paths, _: signing_key(paths)),
    "signers": (lambda paths, _: paths.signers, lambda paths, _: trusted_signers(paths)),
    "projects": (lambda paths, _: paths.projects, lambda paths, root: paths.id_of(root)),
    "slots": (lambda paths, _: paths.admission, lambda paths, _: read_slot_table(paths)),
    "lessons": (lambda paths, _: paths.lessons, lambda paths, _: read_lessons(paths)),
    "wiki": (lambda _, root: root / FOLDER / "meta.json", lambda _, root: Wiki(root)),
    "batch": (lambda paths, _: paths.batches / "b.json", lambda *at: load_batch(*at, "b")),
}


def test_the_typed_files_of_the_first_release_open(rig):
    paths, root = Paths.from_environment(), rig.project
    shutil.copytree(FIXTURES / "typed-v1/config", paths.config, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "typed-v1/project", root, dirs_exist_ok=True)
    settings = load_configuration(paths, root).settings
    places = ResourceFolders(paths, root, settings, pytest.fail)
    assert settings.targets[0].capabilities.context_window == 32_768
    assert settings.fleet.nodes[0].slurm.partition == "gpu"
    assert load_safety_files(paths, root)[0].rules.commands[0].command == "ctest --test-dir out"
    assert "answers short" in profile_text([paths.config / "profile.yaml"], pytest.fail)
    assert look_up_model(paths, "groq", "qwen3-coder-30b").pricing.output == 1.2
    assert [hook.id for hook in load_hooks(places)] == ["lint", "frozen"]
    assert load_servers(places)["papers"].args == ["--stdio"]
    assert (
        "physical units"
        in read_recipe(
            paths.config / "agents/units.md", "user", tool_capabilities(print)
        ).description
    )
    assert read_contract(root / ".quire/fleets/retune.md").header.budget_usd == 1.5
    assert read_registry(root)["test"].node == "gpu"
    assert load_contract(root / "validation.yaml").artifacts[1].path == "out/energy.dat"
    assert read_suite(str(root / "suite.yaml")).tasks[0].id == "off-by-one"
    assert read_manifest(root / "change.json").changes[0].id == "read-first"


@pytest.mark.parametrize(("place", "read"), STORED.values(), ids=STORED)
@pytest.mark.parametrize(("text", "told"), [(NEWER, "from a newer Quire"), ("{", "is damaged")])
def test_a_newer_file_is_told_from_a_damaged_one(rig, place, read, text, told):
    paths = Paths.from_environment()
    path = place(paths, rig.project)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    with pytest.raises(UsageError, match=told):
        read(paths, rig.project)
    assert path.read_text() == text


@pytest.mark.system
async def test_newer_hooks_may_be_guards_and_so_stop_a_turn(rig):
    rig.put({"../home/config/hooks.yaml": "Version: 2\nhooks: []\n"})
    assert "has version 2" in (await rig.run(ScriptedModel())).reason
    assert "has version 2" in rig.quire("doctor", expect=1).stdout


def test_a_newer_line_of_the_audit_log_is_passed_over():
    line = (FIXTURES / "audit-v1.jsonl").read_bytes()
    newer = json.dumps(json.loads(line) | {"version": 2}).encode()
    assert [record.version for record in parse_audit_records([newer, line])] == [1]


async def test_an_entry_that_cannot_be_read_is_named_and_one_of_a_new_kind_is_not(rig):
    await rig.run(ScriptedModel(say("Done.")))
    reply = rig.entries("message")[-1]["id"]
    text = rig.ledger.read_text().replace('"turnEnd"', '"later"')
    rig.ledger.write_text(text.replace('"role":"assistant"', '"role":"assistant","stop":"later"'))
    await rig.run(ScriptedModel(say("Done.")), resume=True)
    assert f"under the ids {reply}: it is damaged, or from a newer Quire" in rig.notices
