"""Loading settings: their layers, their faults, and the folders that hold them."""

import json
import os
import re

import pytest
from msgspec.structs import replace

from quire import UsageError
from quire.dispatch.workdir import worker_script
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.report import effective_values
from quire.settings.trust import hash_project_folder, update_consent
from quire.storage.saving import save_atomically

CLEAN = "autonomy: suggest\norchestrator:\n  thinkingLevel: off\nretry:\n  maxRetries: 7\n"
BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{','.join([f'*{old}'] * 9)}]\n"
    for old, new in zip("abcdefghij", "bcdefghijk", strict=True)
)


def load(rig, content=None):
    if content is not None:
        rig.settings_file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_configuration(Paths.from_environment(), rig.project)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n# mine\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("autonomy: suggest", "Autonomy: Suggest").replace("maxRetries", "maxretries"),
        CLEAN + "targets:\nguardrails:\n  # none yet\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(rig, saved):
    expected = load(rig, CLEAN).settings
    assert (expected.autonomy, expected.retry.max_retries) == ("suggest", 7)
    assert load(rig, saved).settings == expected


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("retry: {maxRetrys: 1}", "`retry.maxRetrys` is unknown. Did you mean `maxRetries`?"),
        ("targets: [{id: a, runtime: b, ulr: c}]", "`targets[0].ulr` is unknown"),
        ("workers: {escalation: {timeout: 1}}", "`workers.escalation.timeout` is unknown"),
        ("retry: {maxRetries: many}", "`retry.maxRetries`: Expected `int`, got `str`"),
        ("retry: {maxRetries: -1}", "`retry.maxRetries`: Expected `int` >= 0"),
        ("autonomy: fullauto", "Did you mean `full-auto`?"),
        ("autonomy: suggest\nAutonomy: full-auto", "given twice"),
        ("autonomy: suggest\nautonomy: full-auto", "line 2: found duplicate key"),
        ("targets: [{id: a, runtime: b}, {id: a, runtime: c}]", "two targets have the id `a`"),
        ("retry:\n\tmaxRetries: 1", "Indent with spaces"),
        ("autonomy:suggest", "a space after each colon"),
        ("theme: !!python/name:os.getcwd", "not valid YAML"),
        (b"# \xb5m\n", "save the file as UTF-8"),
        ("version: 2\nnew: 1", "Upgrade Quire"),
        pytest.param(BOMB, "too large", id="aliases"),
        pytest.param("a: &a [*a]", "too large", id="cycle"),
        pytest.param("a: " + "[" * 5000, "too large", id="nesting"),
        pytest.param("#" * 2**21, "too large", id="size"),
    ],
)
def test_a_fault_in_the_users_file_is_named(rig, content, told):
    with pytest.raises(
        UsageError, match=f"^{re.escape(str(rig.settings_file))}.*{re.escape(told)}"
    ):
        load(rig, content)


@pytest.mark.system
def test_layers_merge_and_config_shows_where_each_value_is_from(rig):
    target = {"id": "a", "runtime": "vllm", "auth": {"headers": {"X-Key": "made-up"}}}
    rig.configure(
        retry={"maxRetries": 1, "baseDelayMs": 1, "maxDelayMs": 1}, theme="x", targets=[target]
    )
    rig.put(
        {
            ".quire/settings.yaml": "retry: {baseDelayMs: 2, maxDelayMs: 2}",
            ".quire/settings.local.yaml": "retry: {maxDelayMs: 3}",
        }
    )
    os.environ["QUIRE_READ_MAX_BYTES"] = "4"
    rows = json.loads(rig.quire("config", "inspect", "--json").stdout)["settings"]
    shown = {row["key"]: (row["value"], row["origin"]) for row in rows}
    assert shown["retry.maxRetries"] == (1, str(rig.settings_file))
    assert shown["retry.baseDelayMs"] == (2, f"{rig.project}/.quire/settings.yaml")
    assert shown["retry.maxDelayMs"] == (3, f"{rig.project}/.quire/settings.local.yaml")
    assert shown["guardrails.readMaxBytes"] == (4, "QUIRE_READ_MAX_BYTES")
    assert shown["retry.enabled"] == (True, "built-in")
    text = rig.quire("config").stdout
    assert re.search(r"theme .*\(no effect\)", text)
    assert "made-up" not in text


def test_delegates_and_nodes_are_shown_by_id_and_without_secrets(rig):
    given = {
        "targets": [{"id": "t", "runtime": "vllm", "url": "http://u:p@h/v1?key=a@b&v=2"}],
        "delegation": {"agents": [{"id": "a", "command": "b", "labels": [], "env": {"K": "x"}}]},
        "fleet": {"nodes": [{"id": "n", "host": "h", "clioCoderEntry": "x"}]},
    }
    values = effective_values(load(rig, json.dumps(given)))
    shown = {each.key: each.value for each in values}
    assert shown["targets.t.url"] == "http://[hidden]@h/v1?key=[hidden]&v=[hidden]"
    assert (shown["delegation.agents.a.env.K"], shown["fleet.nodes.n.host"]) == ("[hidden]", "h")
    assert "delegation.agents" not in shown
    assert [each.key for each in values if not each.used] == ["delegation.agents.a.labels"]


@pytest.mark.parametrize(("more", "entry"), [({}, "clio's"), ({"entry": "own"}, "own")])
def test_a_nodes_clio_coder_entry_starts_its_worker(rig, more, entry):
    given = {"fleet": {"nodes": [{"id": "n", "host": "h", "clioCoderEntry": "clio's"} | more]}}
    (node,) = load(rig, json.dumps(given)).settings.fleet.nodes
    assert worker_script(node, Paths.from_environment()).endswith(f"exec {entry}")


def test_the_variables_for_waiting(rig):
    names = ("STATUS_STUCK", "HOOK_BUDGET", "SHUTDOWN_HOOK")
    os.environ.update({f"QUIRE_{name}_MS": str(100 + n) for n, name in enumerate(names)})
    limits = load(rig).settings.guardrails
    assert (limits.status_stuck_ms, limits.hook_budget_ms, limits.shutdown_hook_ms) == (
        100,
        101,
        102,
    )
    os.environ["QUIRE_HOOK_BUDGET_MS"] = "5"
    with pytest.raises(UsageError, match=r"QUIRE_HOOK_BUDGET_MS is `5`.*100"):
        load(rig)


def test_an_untrusted_project_cannot_cut_hooks_short_or_hide_runs(rig):
    lower = "guardrails: {hookBudgetMs: 100, shutdownHookMs: 1, maxDispatchRuns: 1}"
    rig.put({".quire/settings.yaml": lower})
    limits = load(rig).settings.guardrails
    held = limits.hook_budget_ms, limits.shutdown_hook_ms, limits.max_dispatch_runs
    assert held == (2_000, None, 1_000)


def test_a_switch_takes_the_usual_spellings_and_no_others(rig):
    for text in ("1", "true", " Yes", "ON", "0", "False", "no", "off", ""):
        os.environ["QUIRE_NO_NETWORK_TOOLS"] = text
        assert load(rig).settings.web.enabled == (text not in ("1", "true", " Yes", "ON"))
    os.environ["QUIRE_NO_NETWORK_TOOLS"] = "ture"
    with pytest.raises(UsageError, match="QUIRE_NO_NETWORK_TOOLS is `ture`"):
        load(rig)


def test_a_key_without_effect_has_no_variable(rig):
    os.environ["QUIRE_INTERNAL_DISPATCH_TIMEOUT_MS"] = "many"
    assert "guardrails.internalDispatchTimeoutMs" not in load(rig).origins


def test_a_file_is_on_the_disk_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    path, seen = tmp_path / "a", []
    monkeypatch.setattr(os, "fsync", lambda f: seen.append((os.fstat(f).st_size, path.read_text())))
    save_atomically(path, b"old", sync=False)
    save_atomically(path, b"newer")
    assert (seen, path.read_text()) == ([(5, "old")], "newer")


def test_a_bad_variable_is_named(rig):
    os.environ["QUIRE_READ_MAX_BYTES"] = "50k"
    with pytest.raises(UsageError, match="QUIRE_READ_MAX_BYTES is `50k`"):
        load(rig)


def test_a_fault_in_a_project_file_is_only_reported(rig):
    rig.put({".quire/settings.yaml": "retyr: {}"})
    (warning,) = load(rig).warnings
    assert "Did you mean `retry`? The file was ignored" in warning


def test_a_faulty_project_file_still_makes_things_stricter(rig):
    looser = "sandbox: {network: true}\nretry: {maxRetries: 7}\nguardrails: {readMaxBytes: x}"
    rig.put({".quire/settings.yaml": f"Autonomy: Read-Only\nweb: {{enabled: false}}\n{looser}"})
    settings = load(rig).settings
    assert (settings.autonomy, settings.web.enabled) == ("read-only", False)
    assert not settings.sandbox.network
    assert settings.retry.max_retries != 7


@pytest.mark.parametrize(
    ("text", "autonomy", "has_web", "ceiling"),
    [
        ("autonmy: suggest", "read-only", True, 5),
        ("Autonomy: readonly", "read-only", True, 5),
        ("autonomy:suggest", "read-only", True, 5),
        ("autonomy = suggest", "read-only", True, 5),
        ("retry:\n  autonomy: suggest", "read-only", True, 5),
        ("autonomy: suggest\nweb:\nenabled: false", "suggest", False, 5),
        ('\ufeff{"autonomy": "suggest",\r\n"web": {"enabled": false', "read-only", False, 5),
        ("web: {enabld: false}\nbudget: {sessionCeilingUsd: $1}", "auto-edit", False, 0.01),
        ("# autonomy: suggest\nretry: {maxRetries: [", "auto-edit", True, 5),
        ("compaction: {auto: false}\nretry: {maxRetrys: 1}", "auto-edit", True, 5),
        ("compaction:\n  auto: false\n\tthreshold: 1", "auto-edit", True, 5),
        ("version: 99\nautonomy: suggest\nnovelty: 1", "suggest", True, 5),
    ],
)
def test_a_limit_that_cannot_be_read_counts_as_its_strictest(rig, text, autonomy, has_web, ceiling):
    rig.put({".quire/settings.yaml": text})
    found = load(rig)
    given = found.settings.autonomy, found.settings.web.enabled
    assert (*given, found.settings.budget.session_ceiling_usd) == (autonomy, has_web, ceiling)
    assert ("`autonomy: read-only`" in found.warnings[0]) is (autonomy == "read-only")


def test_a_fault_in_a_trusted_file_is_an_error(rig):
    rig.put({".quire/settings.yaml": "orchestrator: {traget: local}"})
    files = hash_project_folder(rig.project)  # as an earlier release would have trusted them
    update_consent(Paths.from_environment(), rig.project, lambda c: replace(c, trusted=files))
    with pytest.raises(UsageError, match="Did you mean `target`"):
        load(rig)


def test_a_no_break_space_after_a_colon_is_named(rig):
    with pytest.raises(UsageError, match="line 2 has a no-break space"):
        load(rig, "rigor: high\nautonomy:\u00a0suggest\ntheme: dark\n")
    with pytest.raises(UsageError, match="line 1 has a no-break space"):
        load(rig, "autonomy:\u00a0suggest\n")


@pytest.mark.system
def test_paths_follow_the_variables_and_create_nothing(rig):
    os.environ["QUIRE_CACHE_DIR"] = str(rig.root / "fast")
    roots = json.loads(rig.quire("paths", "--json").stdout)
    assert (roots["state"], roots["cache"]) == (f"{rig.home}/state", f"{rig.root}/fast")
    del os.environ["QUIRE_HOME"]
    assert Paths.from_environment().config.is_relative_to(os.environ["HOME"])
    assert sorted(os.listdir(rig.root)) == ["home", "project"]
