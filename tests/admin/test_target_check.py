"""`quire targets check`."""

import json

import pytest
from support.server import call_delta, calls, delta, refuses, says, stream, usage

pytestmark = pytest.mark.system


def cached(text):
    return stream(delta(content=text), usage(100, 5, prompt_tokens_details={"cached_tokens": 90}))


def both():
    paths = (json.dumps({"path": f"{name}.txt"}) for name in ("second", "third"))
    made = (call_delta("read", path, index=n, id=f"c{n}") for n, path in enumerate(paths))
    return stream(*made, finish="tool_calls")


def test_a_sound_target_passes_every_step(rig):
    answers = map(cached, ["marigold", "cobalt and walnut", "Marigold.", "A summary.", "Red."])
    script = calls("read", path="first.txt"), next(answers), both(), *answers
    server = rig.serve(*script, target={"capabilities": {"vision": True}})
    report = json.loads(rig.quire("targets", "check", "--json").stdout)
    assert [step["state"] for step in report["steps"]] == ["works"] * 5
    assert (report["cachedTokens"], report["promptTokens"]) == (450, 500)
    assert (report["adaptations"], report["advice"]) == ([], [])
    assert "The word is walnut." in server.last.results[-1]
    assert list(rig.project.iterdir()) == []


def test_what_was_adapted_and_the_flags_that_would_mend_it_are_named(rig):
    def read(name):
        return says(json.dumps({"tool": "read", "arguments": {"path": f"{name}.txt"}}))

    script = [
        refuses(
            400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'
        ),
        *(read("first"), says("marigold"), read("second"), read("third"), says("cobalt, walnut")),
        *(says("I forget."), says("A summary."), refuses(400, "Bad image"), says("No picture.")),
    ]
    capabilities = {"vision": True, "contextWindow": 16_000}
    rig.serve(*script, target={"runtime": "vllm", "capabilities": capabilities})
    told = " ".join(rig.quire("targets", "check", "lab", expect=1).stdout.split())
    for words in (
        "A call works Two calls at once limited",
        'A second turn limited The server took it, but the answer is wrong. It said: "I forget."',
        "An image fails The server refused it. The cache 0%",
        "so Quire gives tools, calls and results as text.",
        "--enable-auto-tool-choice --tool-call-parser NAME",
        "--enable-prompt-tokens-details",
        "--max-model-len 32768",
    ):
        assert words in told


def test_a_server_that_is_down_fails_the_first_step_and_an_unknown_target_is_a_usage_error(rig):
    rig.serve().close()
    told = rig.quire("targets", "check", expect=1).stdout
    assert ("Cannot reach" in told, told.count("skipped")) == (True, 4)
    assert "`lab`" in rig.quire("targets", "check", "labb", expect=2).stderr


def test_a_key_given_before_the_command_reaches_the_server(rig):
    server = rig.serve(refuses(401, "No."))
    rig.quire("--api-key", "made-up", "targets", "check", expect=1)
    assert server.last.headers["Authorization"] == "Bearer made-up"
