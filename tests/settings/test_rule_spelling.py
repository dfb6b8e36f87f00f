"""A rule of `safety.yaml` holds as it was meant, or is reported."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from quire.core.schema import SchemaError
from quire.safety.grants import starts_with
from quire.safety.paths import PathPolicy, path_rules
from quire.settings.paths import Paths
from quire.settings.rule_spelling import command_readings, path_readings
from quire.settings.safety_file import load_safety_files


def load(rig, key, *entries):
    rig.put({".quire/safety.yaml": json.dumps({key: entries})})
    (file,) = load_safety_files(Paths.from_environment(), rig.project)
    return file


def is_hidden(rig, file, name):
    rules = path_rules(rig.project, Path.home(), Paths.from_environment(), [file])
    return PathPolicy(rules).is_hidden(rig.project / name)


@pytest.mark.parametrize(
    "entry",
    [
        *["“data/b1.csv”", "‘data/b1.csv’", "`data/b1.csv`", "Read(./data/b1.csv)"],
        *["data\\b1.csv", ".\\data\\", "./data/b1.csv", "$PWD/data", "data/**", "**/b1.csv"],
        *["data/**.csv", "data/[abc]1.csv", "data/b[0-9].csv", "data/*.{csv, tsv}", "{raw,data}/"],
        *["data # private", "data# private", "data // private", "\u200bdata\u00a0# private"],
        *["raw, data", "raw,data", "“raw”, “data”", "raw; data", "*.tsv *.csv", "raw\ndata\n"],
    ],
)
def test_a_path_holds_as_meant(rig, entry):
    file = load(rig, "zeroAccessPaths", entry)
    assert file.fault is None
    assert is_hidden(rig, file, "data/b1.csv")
    assert not is_hidden(rig, file, "src/b1.c")


def test_an_odd_name_still_means_itself(rig):
    file = load(rig, "zeroAccessPaths", "app/[id]", "Smith, J.csv")
    assert is_hidden(rig, file, "app/[id]/a")
    assert is_hidden(rig, file, "Smith, J.csv")


def test_the_users_own_file_may_use_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert "/scratch/me/raw" in path_readings("${SCRATCH}/raw", tmp_path, has_variables=True)
    with pytest.raises(SchemaError, match="not set"):
        path_readings("$NO_SUCH_PLACE/raw", tmp_path, has_variables=True)


@pytest.mark.parametrize(
    "entry",
    [
        *["git push *", "git push:*", "Bash(git push:*)", "Bash(git push *)", "“git push”"],
        *["`git push`", "git\u00a0push", "git push # never", "$ git push", "Git push"],
        *["/usr/bin/git push", "$HOME/bin/git push", "git {pull,push}", "git push ..."],
        *["make deploy, git push", "sbatch,git push", "“make deploy”,“git push”"],
    ],
)
def test_a_command_holds_as_meant(rig, entry):
    file = load(rig, "deny", entry)
    assert file.fault is None
    assert any(starts_with(["git", "push", "origin"], each) for each in file.rules.deny)
    assert not any(starts_with(["git", "status"], each) for each in file.rules.deny)


def test_what_is_allowed_is_not_widened():
    assert command_readings("./tools/Sim -n 1,2", tightens=False) == ["./tools/Sim -n 1,2"]


@pytest.mark.parametrize(
    ("key", "entry"),
    [
        *(("deny", e) for e in ["*", "git * --force", "make deploy*", "curl | sh", "A=1 make"]),
        *(("ask", e) for e in ["git push –force", "^git push", "$EDITOR a", "echo 'a", "Bash(*)"]),
        *(("readOnlyPaths", e) for e in ["$HOME/a", r".*\.csv$", "!a", "[!a].c", "C:\\a", "“/a”"]),
    ],
)
def test_what_is_unclear_is_reported(rig, key, entry):
    assert "safety.yaml" in load(rig, key, entry).warning


def test_a_respelt_path_holds_beside_a_fault(rig):
    file = load(rig, "zeroAccessPaths", "$HOME/a", "“data”")
    assert file.fault
    assert is_hidden(rig, file, "data/b1.csv")


@seed(1)
@given(st.text("ab/\\*{}[],.-$~ #\"'“`(:)\n\0", max_size=20))
def test_any_entry_is_read_or_reported(entry):
    with suppress(SchemaError):
        path_readings(entry, Path("/nowhere"), has_variables=True)
    with suppress(SchemaError):
        assert not any(starts_with([], each) for each in command_readings(entry, tightens=True))
