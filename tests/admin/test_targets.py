"""Setting up targets and keys, by flags and by questions."""

import json
import os
import re
import shutil
import socket
import stat

import pytest
from support.folders import FIXTURES
from support.server import calls, delta, refuses, says, stream, usage
from support.tmux import Tmux

from quire.models.keys import find_key
from quire.settings.credentials import load_keys
from quire.settings.layers import load_configuration
from quire.settings.paths import Paths
from quire.settings.schema import Target

pytestmark = pytest.mark.system

KEY = "made-up-key-4711"


def unconfigured(rig, *script, models=("m", "other")):
    server = rig.serve(*script)
    server.pages["/v1/models"] = {"data": [{"id": m, "max_model_len": 40_000} for m in models]}
    rig.settings_file.unlink()
    return server


def given(rig):
    return load_configuration(Paths.from_environment(), rig.project).given


def add(rig, name, url, *more, **options):
    return rig.quire("configure", "--id", name, "--runtime", "vllm", "--url", url, *more, **options)


def test_configure_then_probe_list_and_run(rig):
    server = unconfigured(rig, says("Ok."))
    rig.settings_file.write_text("# mine\nRetry:\n  maxRetries: 1  # few\n")
    assert not add(rig, "lab", server.url, "--model", "m", "--api-key", KEY).stderr
    assert rig.settings_file.read_text().startswith("# mine\nRetry:\n  maxRetries: 1  # few\n")
    assert stat.S_IMODE((rig.home / "config/credentials.yaml").stat().st_mode) == 0o600
    (row,) = json.loads(rig.quire("targets", "--probe", "--json").stdout)["targets"]
    assert (row["roles"], row["reachable"], row["key"]) == (
        ["orchestrator"],
        True,
        "stored as `lab`",
    )
    assert rig.quire("run", "Go.").stdout == "Ok.\n"
    assert server.last.headers["Authorization"] == f"Bearer {KEY}"
    assert json.loads(rig.quire("doctor", "--json").stdout)["ok"]
    server.close()
    listed = rig.quire("models", "oth", "--offline").stdout.split()
    assert listed[-6:] == ["lab", "other", "40,000", "discovered", "unknown", "loaded"]


def test_a_slip_gets_one_sentence_and_the_next_command(rig):
    server = unconfigured(rig)
    assert "`quire models --target lab`" in add(rig, "lab", server.url, "--model", "n").stderr
    assert "does not list the model `n`" in rig.quire("targets", "--probe", expect=1).stderr
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        add(rig, "lab", f"127.0.0.1:{unused.getsockname()[1]}", "--force")
        assert "Cannot reach" in rig.quire("doctor", expect=1).stdout
    told = rig.quire("run", "--target", "anthropic", "--model", "m", "Go.", expect=2).stderr
    assert "Set ANTHROPIC_API_KEY, or run `quire auth login anthropic`." in told


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("configure", "need a terminal"),
        ("configure --runtime vlm", "Did you mean `vllm`?"),
        ("configure --runtime openai-compat", "Give --url"),
        ("configure --id new --model m", "Give --runtime"),
        ("configure --id a/b --runtime vllm", "cannot be a name"),
        ("configure --id lab --url elsewhere:1", "add --force"),
        ("configure --id new --runtime vllm --url ftp://a", "cannot be used"),
        ("configure --id lab --api-key-env sk-1", "name of a variable"),
        ("targets use lav", "Did you mean `lab`?"),
        ("targets rename lab lab", "already"),
        ("targets profile bind scout none", "no profile `none`"),
        ("auth login lab", "not a key"),
    ],
)
def test_a_mistake_changes_nothing(rig, words, told):
    rig.serve()
    before = rig.settings_file.read_bytes()
    assert told in rig.quire(*words.split(), expect=2).stderr
    assert rig.settings_file.read_bytes() == before
    assert set(os.listdir(rig.home / "config")) - {".cache"} == {"settings.yaml"}


def test_roles_profiles_and_keys_follow_their_target(rig):
    server = unconfigured(rig)
    add(rig, "a", server.url, "--set-fleet-default", "--agent-profile", "p", "--api-key", KEY)
    add(rig, "b", server.url)
    assert given(rig)["orchestrator"] == {"target": "a"}
    for words in (
        "use b --model other",
        "rename a c",
        "profile bind scout p",
        "profile rename p q",
        "profile r b --thinking High",
        "convert b --runtime sglang",
    ):
        rig.quire("targets", *words.split())
    found = given(rig)
    assert (found["orchestrator"], found["targets"][1]["runtime"]) == (
        {"target": "b", "model": "other"},
        "sglang",
    )
    assert found["workers"] == {
        "default": {"target": "c"},
        "profiles": {"q": {"target": "c"}, "r": {"target": "b", "thinkingLevel": "high"}},
        "agentBindings": {"scout": "q"},
    }
    assert rig.quire("targets", "fleet").stdout.split()[4:] == [
        "(default)",
        "c",
        "q",
        "c",
        "r",
        "b",
        "high",
    ]
    assert rig.quire("auth", "status", "c").stdout == "c: stored as `c`\n"
    assert "bound to scout" in rig.quire("targets", "profile", "remove", "q", expect=2).stderr
    assert "no target: fleet, profile q" in rig.quire("targets", "remove", "c").stdout
    assert not load_keys(Paths.from_environment())


def test_auth_stores_and_names_keys_but_never_shows_them(rig):
    os.environ["GROQ_API_KEY"] = KEY
    rig.quire("auth", "login", "openai", piped=f"\ufeff{KEY}\r\n")
    assert load_keys(Paths.from_environment()) == {"openai": KEY}
    listed = " ".join(rig.quire("auth", "list").stdout.split())
    assert "openai stored as `openai`" in listed
    assert "groq $GROQ_API_KEY" in listed
    (path := rig.home / "config/credentials.yaml").chmod(0o644)
    assert "Others can read" in rig.quire("doctor", expect=1).stdout
    rig.quire("doctor", "--fix")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    rig.quire("auth", "logout", "openai")
    rig.quire("auth", "status", "openai", expect=1)
    path.write_text(f"keys: {{a: {KEY}, a: {KEY}2}}")
    assert KEY not in rig.quire("auth", "list", expect=2).stderr


def test_a_runtimes_key_goes_only_to_its_own_address(rig):
    os.environ["OPENAI_API_KEY"] = KEY
    shutil.copy(FIXTURES / "credentials-v1.yaml", rig.home / "config/credentials.yaml")
    paths = Paths.from_environment()
    assert find_key(Target("a", "openai"), paths).value == KEY
    assert find_key(Target("a", "groq"), paths).value == "made-up-sample"
    for name in ("openai", "groq"):
        assert find_key(Target(name, name, "http://127.0.0.1:1"), paths) is None


def test_a_key_is_in_no_file_that_quire_keeps_and_in_no_error(rig):
    rig.put({"notes": f"key: {KEY}\n"})
    edit = calls("edit", path="notes", edits=[{"oldText": "key:", "newText": "token:"}])
    rig.serve(calls("read", path="notes"), edit, refuses(401, f"bad key {KEY}"))
    rig.quire("auth", "login", piped=KEY)
    done = rig.quire("run", "--json", "Go.", expect=1)
    assert "key: [key hidden]" in done.stdout
    kept = [
        p for name in ("sessions", "audit") for p in (rig.home / "state" / name).rglob("*.jsonl")
    ]
    assert KEY not in done.stdout + done.stderr + "".join(path.read_text() for path in kept)


async def test_the_ceiling_stops_a_session_on_every_branch_until_it_is_raised(rig):
    dear = stream(delta(content="Ok."), usage(1_000_000, 1))
    server = rig.serve(
        dear,
        dear,
        dear,
        target={
            "pricing": {"input": 3, "output": 15},
            "capabilities": {"contextWindow": 9_000_000},
        },
    )
    async with rig.open() as session:
        await session.run("One.")
        await session.run("Two.")
        session.branch(rig.entries("turnEnd")[0]["id"])
    async with rig.open(resume=True) as session:
        outcome = await session.run("Three.")
        assert (outcome.status, len(server.requests)) == ("stopped", 2)
        assert "has cost $6.00, and its ceiling is $5" in outcome.reason
        await session.configure({"budget.sessionCeilingUsd": 7})
        assert (await session.run("Go on.")).status == "completed"


def test_the_first_start_finds_a_server_and_a_key_and_sets_one_up(rig):
    """The usual ports are tried, so Quire and the server are in a network of their own."""
    os.environ["MISTRAL_API_KEY"] = KEY
    terminal = Tmux(rig, ready="Where is your model?", alone=True)
    screen = " ".join(terminal.expect("MISTRAL_API_KEY is set").split())
    assert re.search(r"› vLLM running here, 2 models, on port \d+ Mistral", screen)
    terminal.press("Enter")
    terminal.expect("Which model?")
    terminal.send("oth")
    terminal.expect("vllm/other, 40,000 tokens")
    terminal.send("Go.")
    terminal.expect("It works.")
    terminal.send("/targets")
    terminal.expect("answers, 2 models")


def test_the_questions_take_an_address_and_a_key_without_showing_it(rig):
    terminal = Tmux(rig, "configure", ready="Where is your model?", alone=True)
    terminal.send("any openai")
    terminal.expect("The address of")
    terminal.send("127.0.0.1:1")
    terminal.expect("Give it a key")
    terminal.press("Down", "Enter")
    terminal.expect("The key >")
    terminal.press(KEY)
    terminal.expect("*" * len(KEY))
    terminal.press("Enter")
    terminal.expect("Cannot reach", 2)
    terminal.expect("Go on regardless")
    terminal.send("regard")
    terminal.expect("The model's name")
    terminal.send("mine")
    terminal.expect("Try it with a short real session?")
    terminal.press("Down", "Enter")
    terminal.expect("The model has not answered.")
    assert KEY not in terminal.expect("exit 0 restored")
    assert given(rig)["targets"] == [
        {"id": "server", "runtime": "openai-compat", "url": "127.0.0.1:1", "defaultModel": "mine"}
    ]
    assert load_keys(Paths.from_environment()) == {"server": KEY}


def test_the_model_of_a_role_gives_way_only_to_another_model(rig):
    lab = {"id": "lab", "runtime": "vllm", "url": "127.0.0.1:9", "defaultModel": "m"}
    rig.configure(targets=[lab], orchestrator={"target": "lab", "model": "big"})

    rig.quire("targets", "use", "lab", "--background-model", "small")
    assert "big" in rig.settings_file.read_text()
    rig.quire("configure", "--id", "lab", "--model", "other")
    assert "big" not in rig.settings_file.read_text()


def test_half_a_price_is_refused_rather_than_counted_as_free(rig):
    rig.configure(targets=[{"id": "lab", "runtime": "vllm", "pricing": {"input": 1}}])
    assert "output" in rig.quire("targets", expect=2).stderr


def test_a_runtime_is_suggested_by_the_start_of_its_name(rig):
    assert "`openrouter`" in rig.quire("run", "--target", "openrou", "Go.", expect=2).stderr


def test_the_model_that_a_run_would_use_is_the_one_shown_and_probed(rig):
    add(rig, "lab", unconfigured(rig).url, "--model", "m")
    rig.quire("targets", "use", "lab", "--model", "other")
    assert " other " in rig.quire("targets").stdout
    rig.quire("targets", "use", "lab", "--model", "nope")
    assert "does not list the model `nope`" in rig.quire("doctor", expect=1).stdout


def test_a_servers_only_model_is_used_as_soon_as_it_changes(rig):
    server = unconfigured(rig, says("Ok."), models=["first"])
    add(rig, "lab", server.url)
    server.pages["/v1/models"] = {"data": [{"id": "second"}]}
    rig.quire("run", "Go.")
    assert server.last.body["model"] == "second"


def test_a_failure_is_not_preceded_by_advice_on_the_window(rig):
    server = unconfigured(rig, refuses(404, "no such model"))
    add(rig, "lab", server.url, "--model", "m")
    unknown = rig.quire("run", "--model", "nope", "Go.", expect=1).stderr
    server.close()
    shutil.rmtree(rig.home / "cache")
    unreached = rig.quire("run", "Go.", expect=1).stderr
    assert "quire models" in unknown
    assert "Cannot reach" in unreached
    assert "window" not in unknown + unreached


def test_a_model_that_cannot_reason_is_not_asked_to(rig):
    server = unconfigured(rig, says("Ok."))
    add(rig, "lab", server.url, "--model", "m", "--reasoning", "false")
    rig.quire("run", "--thinking", "high", "Go.")
    assert "reasoning_effort" not in server.last.body


def test_a_key_that_is_withheld_from_a_gateway_is_named_with_the_remedy(rig, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    rig.quire("configure", "--runtime", "groq", "--url", unconfigured(rig).url, "--model", "m")
    assert "--api-key-env GROQ_API_KEY" in rig.quire("auth", "status", "groq", expect=1).stdout


def test_a_probe_finds_that_bedrock_has_no_region(rig):
    rig.configure(targets=[{"id": "aws", "runtime": "bedrock", "defaultModel": "m"}])
    assert "Set AWS_REGION" in rig.quire("doctor", expect=1).stdout


def test_the_comment_on_a_value_that_is_cleared_stays(rig):
    url = unconfigured(rig).url
    rig.settings_file.write_text("orchestrator:\n  target: embedded\n  model: m2  # why m2\n")
    add(rig, "lab", url, "--model", "m", "--set-orchestrator")
    assert "  target: lab\n  # why m2\n" in rig.settings_file.read_text()


def test_removing_a_target_keeps_a_key_that_another_names(rig):
    place = {"runtime": "openai-compat", "url": rig.serve().url}
    rig.configure(targets=[{"id": "a", **place}, {"id": "b", **place, "auth": {"apiKeyRef": "a"}}])
    rig.quire("auth", "login", "a", "--api-key", KEY)
    rig.quire("targets", "remove", "a")
    assert load_keys(Paths.from_environment()) == {"a": KEY}
