"""Saving settings changes what was asked, and no other character."""

import copy
import io
import random
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from quire.storage.documents import parse_mapping
from quire.storage.splicing import splice_yaml

FILE = """\
# Mine.
---
targets:  # servers
  # the lab
  - id: lab
    runtime: vllm  # for now

  # at home
  - id: home
    runtime: ollama-native

# Who talks.
orchestrator:
  target: lab
  model: big

# How far it may go.
autonomy: suggest
"""
SHARED = """\
targets:
  - &a
    id: a
    runtime: vllm
    defaultModel: m
  - <<: *a
    id: b
orchestrator: &o {target: a}
background: *o
"""


def read(text):
    return parse_mapping(text.encode(), Path("settings.yaml"), newest=1)


@pytest.mark.system
@pytest.mark.parametrize(
    ("command", "old", "new"),
    [
        ("targets use home", "  target: lab\n  model: big\n", "  target: home\n"),
        ("targets remove home", "  - id: home\n    runtime: ollama-native\n", ""),
        ("targets rename home den", "id: home", "id: den"),
        (
            "configure --id e --runtime embedded",
            "ollama-native\n",
            "ollama-native\n  - id: e\n    runtime: embedded\n",
        ),
        (
            "targets profile set fast home",
            "suggest\n",
            "suggest\nworkers:\n  profiles:\n    fast:\n      target: home\n",
        ),
    ],
)
@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_command_changes_only_its_own_lines(rig, command, old, new, encoding, ending):
    rig.settings_file.write_bytes(FILE.replace("\n", ending).encode(encoding))

    rig.quire(*command.split())

    wanted = FILE.replace(old, new).replace("\n", ending)
    assert rig.settings_file.read_bytes() == wanted.encode(encoding)


def test_the_last_target_can_go_and_every_comment_stays():
    text = splice_yaml(FILE, read(FILE) | {"targets": []}, read)

    assert "targets" not in read(text)
    assert text.count("#") == FILE.count("#") - 1  # the one inside an entry went with it


def test_a_change_does_not_pass_through_an_anchor():
    wanted = read(SHARED)
    wanted["targets"][0]["defaultModel"] = "n"
    wanted["targets"][0]["url"] = "http://a:1"
    wanted["orchestrator"]["target"] = "b"

    after = read(splice_yaml(SHARED, wanted, read))

    assert after["targets"][1] == {"id": "b", "runtime": "vllm", "defaultModel": "m"}
    assert after["background"] == {"target": "a"}
    assert after == wanted


@pytest.mark.system
@pytest.mark.parametrize(
    ("text", "command", "told"),
    [
        (SHARED, "targets remove a", "anchor"),
        ("targets: {id: a}\n", "configure --runtime embedded", "targets"),
        ("targets: 3\n", "configure --runtime embedded", "targets"),
        ("orchestrator: lab\n", "configure --runtime embedded", "orchestrator"),
        ("targets: [{id: a}]\n", "targets convert a --runtime vllm", "runtime"),
    ],
)
def test_a_file_that_cannot_take_the_change_is_left_alone(rig, text, command, told):
    rig.settings_file.write_text(text)

    done = rig.quire(*command.split(), expect=2)

    assert told in done.stderr
    assert str(rig.settings_file) in done.stderr
    assert rig.settings_file.read_text() == text


def random_value(rng, depth):
    if depth == 0 or rng.random() < 0.4:
        return rng.choice([1, 2.5, True, "a b", "x: y", "#no", "http://h:1", "é😀", "l1\nl2", "-"])
    values = [random_value(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    return values if rng.random() < 0.4 else dict(zip(rng.sample("abcde", 3), values, strict=False))


def mutate(rng, value):
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if isinstance(value[key], dict | list) and rng.random() < 0.6:
        mutate(rng, value[key])
    elif len(value) > 1 and rng.random() < 0.3:
        del value[key]
    elif isinstance(value, list) and rng.random() < 0.5:
        value.append(random_value(rng, 2))
    else:
        value[rng.choice("abcdef") if isinstance(value, dict) else key] = random_value(rng, 2)


@pytest.mark.parametrize("flow", [False, None, True])
def test_any_change_to_any_layout_reads_back_and_keeps_the_outer_comments(flow):
    for seed in range(60):
        rng, yaml, written = random.Random(seed), YAML(), io.StringIO()
        original = {name: random_value(rng, 3) for name in "ab"}
        wanted = copy.deepcopy(original)
        for _ in range(3):
            mutate(rng, wanted)
        yaml.default_flow_style = flow
        yaml.dump(original, written)

        text = splice_yaml(f"# above\n{written.getvalue()}# below\n", wanted, read)

        assert read(text) == wanted, seed
        assert text.startswith("# above\n")
        assert text.endswith("# below\n")
