import json
import os

import pytest

from quire.testing import call
from quire.tools.credential_present import credential_present


async def ask(rig, name="TOKEN", **options):
    asked = call("credential_present", name=name, options=options)
    (ended,) = await rig.play(asked, tools=[credential_present])
    assert "traceback" not in ended.details, ended.details["traceback"]
    return ended.message.text if ended.message.is_error else json.loads(ended.message.text)


async def test_the_reply_says_where_it_looked_and_never_holds_the_value(rig):
    os.environ |= {"TOKEN": "hunter2", "BLANK": " "}
    rig.put({".env": "TOKEN=hunter3\n"})
    checked = ["environment", ".env"]
    reply = {"name": "TOKEN", "present": True, "source": "environment", "checked": checked}
    assert await ask(rig) == reply
    assert "hunter" not in rig.ledger.read_text()
    assert await ask(rig, source="file") == reply | {"source": "file", "checked": [".env"]}
    assert await ask(rig, source="environment") == reply | {"checked": ["environment"]}
    assert await ask(rig, "BLANK") == reply | {"name": "BLANK", "present": False, "source": None}


@pytest.mark.parametrize(
    ("text", "present"),
    [
        ("\ufeffTOKEN=a\r\n", True),
        ("A=\n  export TOKEN = 'a b' # note\n", True),
        ('A="x\\"\ny"\nTOKEN="#"', True),
        ("TOKEN=#a", True),
        ("# old Mac\rTOKEN=a\rB=b\r", True),
        (b"A=\xff\nTOKEN=\xfe", True),
        ("TOKEN=\r\nB=b\r\n", False),
        ('TOKEN="" # unset\n', False),
        ("TOKEN=''", False),
        ("TOKEN= # fill in\n", False),
        ("TOKEN=a\nTOKEN=\n", False),
        ("# TOKEN=a\nMY_TOKEN=a\nTOKEN_2=a\ntoken=a\nA=TOKEN=a\n", False),
        ('KEY="first\nTOKEN=a\nlast"', False),
        ("KEY='never closed\nTOKEN=a\n", False),
        ("TOKEN==\n", False),
    ],
)
async def test_a_dotenv_file_is_read_as_its_loaders_read_it(rig, text, present):
    rig.put({"conf/prod.env": text})
    assert (await ask(rig, file="conf/prod.env"))["present"] is present


@pytest.mark.parametrize("name", ["TOKEN=h", "TOKEN=.*", "TOK.N", "TOKEN\n", ""])
async def test_a_name_cannot_probe_a_value(rig, name):
    rig.put({".env": "TOKEN=hunter2\n"})
    assert (await ask(rig, name)).startswith("Nothing was done: `name`")


async def test_only_a_file_that_was_asked_for_must_be_readable(rig):
    rig.put({".env/pyvenv.cfg": "", "large": "A=b\n" * 300_000})
    os.mkfifo(rig.project / "pipe")
    assert (await ask(rig))["checked"] == ["environment"]
    assert "No such file" in await ask(rig, file="absent")
    assert "named pipe" in await ask(rig, file="pipe")
    assert "over 1MB" in await ask(rig, file="large")
