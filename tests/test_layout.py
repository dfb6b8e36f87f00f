"""Rules on the source's names and docstrings, and that the architecture page names real things."""

import ast
import re
from collections import Counter

from support.folders import ROOT, TESTS

SOURCE = ROOT / "src/quire"
MODULES = {
    path: ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
    if "starter" not in path.parts
}
CLASSES = [
    node for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef)
]


def test_each_class_has_a_name_of_its_own():
    assert [name for name, n in Counter(each.name for each in CLASSES).items() if n > 1] == []


def test_each_module_and_public_class_has_a_docstring():
    assert [path for path, tree in MODULES.items() if not ast.get_docstring(tree)] == []
    assert [c.name for c in CLASSES if not (ast.get_docstring(c) or c.name[0] == "_")] == []


def test_each_folder_of_tests_is_named_after_a_package():
    folders = {path.parent.name for path in TESTS.glob("*/test_*.py")}
    assert folders <= {path.name for path in SOURCE.iterdir()}


def test_the_architecture_page_follows_a_call_in_the_order_of_the_code():
    page = (ROOT / "docs/architecture.md").read_text()
    for name in ("agent/turn.py", "agent/gate.py"):
        steps = page.partition(f"**In `{name}`")[2].partition("**In `")[0]
        source = (SOURCE / name).read_text()
        places = [source.index(f"def {each}(") for each in re.findall(r"\d\. `(\w+)`", steps)]
        assert len(places) > 2
        assert places == sorted(places)


def test_the_pages_for_contributors_name_files_that_exist():
    text = "".join((ROOT / f"docs/{n}.md").read_text() for n in ("architecture", "extending"))
    named = set(re.findall(r"`((?!src/|tests/tools)\w+/[\w/]+\.py)`", text))
    assert [n for n in named if not ((SOURCE / n).exists() or (ROOT / n).exists())] == []
