"""What the redactor takes for a secret, and what it leaves. All of these are made up."""

import base64
import json
import random

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from quire.core.text import clip_line
from quire.workspace.environment import secret_variables
from quire.workspace.secrets.redactor import Redactor

VALUE = "q4Tz8Lm2Vx7Rb1Nc5Hd9Wk3P"
HIDDEN = "[key hidden]"
BODY = base64.b64encode(random.Random(1).randbytes(48 * 5 + 7)).decode()
LINES = [BODY[at : at + 64] for at in range(0, len(BODY), 64)]
KEY = ["-----BEGIN RSA PRIVATE KEY-----", *LINES, "-----END RSA PRIVATE KEY-----"]


@pytest.mark.parametrize(
    ("form", "value"),
    [
        ("+API_TOKEN={}", VALUE),
        ("-COPERNICUS={}\n", VALUE),
        ("-DB_PASSWORD={}", "hunter2"),
        ("DB_PASSWORD={} # old", "correcthorse"),
        ("DB_PASSWORD={}", "p@ss(w0rd)!#9"),
        ("a.env:3:export PGPASSWORD='{}'", "two words"),
        ('declare -x SLURM_JWT="{}"', VALUE),
        ("AWS_SECRET_ACCESS_KEY={}", f"/{VALUE}+x"),
        ("MAILER_API_KEY={}", f"SG.{VALUE}.{VALUE}"),
        ("WEATHER_KEY={}", "0f3a9c1e7b5d2846" * 2),
        ("API_TOKEN={}", VALUE * 20),
        ('{{"apiKey": "{}", "n": 1}}', VALUE),
        ('"A=1\\nAPI_TOKEN={}\\nB=2"', VALUE),
        ("  password: {}", "Tr0ub4dor&3"),
        ("aws_secret_access_key = {}", VALUE),
        ("tool --token {} -v", VALUE),
        ("https://h.invalid/a?token={}&page=2", VALUE),
        ("postgres://me:{}@db.invalid/x", "s3@cret"),
        ("redis://:{}@db.invalid", "opensesame"),
        ("https://{}@git.invalid/a.git", VALUE),
        ("Authorization: Bearer {}", VALUE),
        ("use {}.", f"ghp_{VALUE}"),
        ("({})", f"sk-proj-{VALUE}"),
        ("{}", f"eyJ{VALUE}.eyJ{VALUE}.{VALUE}"),
    ],
)
def test_a_shape_is_hidden_and_what_is_around_it_stays(form, value):
    assert Redactor()(form.format(value)) == form.format(HIDDEN)


@pytest.mark.parametrize(
    "code",
    [
        "token = next(stream)",
        "password = base64.b64decode(text)",
        "connect(PASSWORD=settings.PASSWORD, TOKEN=token)",
        "export API_TOKEN=$(cat ~/.token) DB_PASSWORD=${PASSWORD} GH_TOKEN=$TOKEN",
        "API_KEY=your-key-here SECRET_KEY=<fill in> DB_PASSWORD= X=1",
        "MAX_TOKENS=100000000 TOKEN_FILE=/run/token TOKENIZERS_PARALLELISM=false",
        "      TOKEN=LINE(1:5)\n      N_PASS=N_PASS+1",
        'key = "9f86d081884c7d659a2feaa0c55ad015"',
        "postgres://user:password@localhost https://host:8080/a@b git@host:a.git",
        "private_key: ed25519.Ed25519PrivateKey",
        "task-0123456789abcdef0123 sk-learn-compatible-estimators",
        f'START = "{KEY[0]}"\nEND = "{KEY[-1]}"\n',
        "\n".join(KEY).replace("RSA PRIVATE KEY", "CERTIFICATE"),
    ],
)
def test_code_is_left_alone(code):
    assert Redactor()(code) == code


@pytest.mark.parametrize("prefix", ["", "+", "-", "keys/id_rsa:12: ", "    7\t"])
@pytest.mark.parametrize("lines", [KEY, KEY[:3], KEY[3:]], ids=["whole", "start", "end"])
def test_a_private_key_is_hidden_line_by_line(prefix, lines):
    shown = [line if line.startswith("-") else HIDDEN for line in lines]
    text, wanted = ("".join(f"{prefix}{line}\n" for line in each) for each in (lines, shown))
    assert Redactor()(text).replace(f"+{HIDDEN}", HIDDEN) == wanted.replace(f"+{HIDDEN}", HIDDEN)


@pytest.mark.parametrize("text", [json.dumps({"private_key": "\n".join(KEY)}), " ".join(KEY)])
def test_a_private_key_on_one_line_is_hidden(text):
    assert Redactor()(text).count(HIDDEN) == len(LINES)


def test_only_the_secrets_of_a_file_are_hidden_elsewhere(tmp_path):
    (tmp_path / "deploy").mkdir()
    (tmp_path / ".env.example").write_text("API_TOKEN=fill-in-number-1\n")
    (tmp_path / "deploy/prod.env").write_bytes(
        "\ufeffHOST=localhost\r\nPORT=8000\r\nDEBUG=true\r\nDB_PASSWORD=postgres\r\n"
        f"MODEL=Qwen2.5-72B-Instruct\r\nLAB = '{VALUE}'\r\nSMTP_PASS=hunter2 # old\r\n"
        "export URL=mysql://me:a%21b9cd@db.invalid\r\n".encode()
    )
    redactor = Redactor()
    redactor.search_folder(tmp_path)
    plain = "localhost 8000 true postgres Qwen2.5-72B-Instruct fill-in-number-1 "
    assert redactor(f"{plain}{VALUE} hunter2 a!b9cd") == plain + " ".join([HIDDEN] * 3)


@pytest.mark.parametrize("width", range(60, 100, 4))
def test_a_value_is_hidden_on_both_sides_of_a_cut(width):
    shown = Redactor([VALUE])(clip_line(f"{VALUE}{'.' * 200}{VALUE}", width))
    assert shown.startswith(HIDDEN)
    assert shown.endswith(HIDDEN)


def test_which_variables_are_withheld(monkeypatch):
    names = "PGPASSWORD MYSQL_PWD SSHPASS GITHUB_PAT SLURM_JWT HF_TOKEN SECRET_KEY_BASE LAB_KEY"
    secret = dict.fromkeys(names.split(), VALUE) | {"DB": "postgres://me:pw@db.invalid/x"}
    plain = {
        "PWD": "/a",
        "OLDPWD": "/b",
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "4096",
        "SSH_PRIVATE_KEY": "/home/me/.ssh/id_rsa",
        "BEARER_TOKEN_FILE": "token",
        "SSH_AUTH_SOCK": "/run/agent",
        "SORT_KEY": "name",
        "FILE_PAT": "*.c",
        "https_proxy": "http://me:pw@proxy.invalid",
    }
    for name, value in (secret | plain).items():
        monkeypatch.setenv(name, value)
    assert secret_variables(()) & {*secret, *plain} == set(secret)


PIECES = ["API_TOKEN", "=", '"', "'", "\n", " ", "\\", "://", ":", "@", "İ", "…", VALUE, *KEY[::3]]


@seed(1)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_keeps_its_lines_and_loses_a_known_value(text):
    shown = Redactor([VALUE])(text)
    assert VALUE not in shown
    assert shown.count("\n") == text.count("\n")


@pytest.mark.parametrize(
    "line",
    [
        "TOL_PASS=1.0e-08",
        "CHECK_PASS=0.001234",
        "DID_PASS=.true.",
        "LLVM_PASS=mem2reg",
        "INPUT_PAT=run_*.nc",
        "RUN=Re100Pr07Ra1e6Nx128Ny64",
        "password = new_password2",
    ],
)
def test_a_setting_of_a_simulation_is_left_alone(line):
    assert Redactor()(line) == line


@pytest.mark.parametrize("form", ["POSTGRES_PASSWORD: {}", "password = {}", 'db_password = "{}"'])
def test_a_password_that_a_person_chose_is_hidden(form):
    assert Redactor()(form.format("Summer2024!")) == form.format(HIDDEN)
