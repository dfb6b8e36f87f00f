import os
import subprocess

import pytest
from support.rig import need
from support.server import calls, says

pytestmark = pytest.mark.system

NAME = "größe-λ.txt"
NO_HELP = {"PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
SHOW_LOCALE = "echo $LANG/$LC_ALL/$LC_CTYPE/$PYTHONUTF8"


@pytest.fixture(scope="module")
def locales(tmp_path_factory):
    need("update-locale")  # its package has the sources
    folder = tmp_path_factory.mktemp("locales")
    made = folder / "de_DE.ISO-8859-1"
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", made], check=True)
    return str(folder)


@pytest.mark.parametrize(
    "locale",
    [
        {"LANG": "C"},
        {"LC_ALL": "POSIX", **NO_HELP},
        {"LANG": "xx_XX.UTF-8", "LC_CTYPE": "xx_XX.UTF-8"},
        {"LANG": "de_DE.ISO-8859-1"},
    ],
    ids=["c", "posix", "missing", "latin-1"],
)
def test_names_and_text_are_utf8_and_commands_keep_the_locale(rig, locales, locale):
    rig.commit({NAME: "Δx = 0.5 µm\n"})
    server = rig.serve(
        calls("read", path=NAME),
        calls("edit", path=NAME, edits=[{"oldText": "0.5", "newText": "½"}]),
        calls("grep", pattern="Δx"),
        calls("bash", command=f"cp {NAME} ü.txt; export U=é; {SHOW_LOCALE}"),
        calls("bash", command="echo $U; cat ü.txt"),
        says("Fertig ✓"),
    )
    given = {k: v for k, v in os.environ.items() if k != "LANG"} | locale | {"LOCPATH": locales}

    def quire(*args):
        return rig.quire(*args, env=given, encoding="utf-8").stdout

    assert "Fertig ✓" in quire("run", "--autonomy", "full-auto", "Ändere λ")
    read, _, found, seen, shown = server.last.results
    assert "Ändere λ" in str(server.last.messages)
    assert "Δx = 0.5 µm" in read
    assert NAME in found
    names = "LANG", "LC_ALL", "LC_CTYPE", "PYTHONUTF8"
    assert seen == "/".join(locale.get(name, "") for name in names)
    assert shown == "é\nΔx = ½ µm"
    assert "+Δx = ½ µm" in quire("diff")
    assert "Ändere λ" in quire("session", "export", "--format", "md", "--out", "-")
    assert NAME in quire("undo")
    assert rig.text(NAME) == "Δx = 0.5 µm\n"
    quire("redo")
    quire("commit", "--all", "-m", "Größe λ")
    assert rig.git("log", "-1", "--format=%s") == "Größe λ\n"
