"""The manual: its links, its generated pages, and that it leaves nothing out."""

import re

import pytest
from support import references
from support.folders import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
ABOUT_THE_CODE = ("AGENTS.md", "CONTRIBUTING.md", "architecture.md", "extending.md")
USER_PAGES = [page for page in PAGES if page.name not in ABOUT_THE_CODE]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_every_link_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / name if name else page
        assert linked.exists(), name
        assert not anchor or anchor in anchors(linked), f"{name}#{anchor}"


@pytest.mark.parametrize("name", references.PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert (ROOT / "docs" / name).read_text() == references.PAGES[name](), "Run `make docs`."


def test_every_command_has_an_example():
    assert [n for n, each in references.every_command() if "Example" not in each.help] == []


def test_every_setting_is_explained_somewhere():
    written = "".join(page.read_text() for page in PAGES if page.name not in references.PAGES)
    keys = re.findall(r"(?m)^\| `[^`]*?(\w+)` ", references.settings_page())
    assert [key for key in keys if not re.search(rf"\b{key}\b", written)] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda p: p.name)
def test_a_page_for_users_names_no_source_file(page):
    """Source files move, so only the pages about the code name them."""
    packages = "|".join(each.name for each in (ROOT / "src/quire").iterdir() if each.is_dir())
    assert not re.findall(rf"src/quire\S*|`(?:quire/)?(?:{packages})/\S+\.py`", page.read_text())
