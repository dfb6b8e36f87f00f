"""The private loopback and the proxy. Every host here is in the tests' own network namespace."""

import hashlib
import os
import shutil
import sys
import zipfile
from urllib.parse import quote

import pytest
from support.internet import PASSWORD, open_internet
from support.rig import need

pytestmark = pytest.mark.system

HELLO = "hello from the site"
CURL = "curl -sS"


@pytest.fixture(scope="module")
def internet(tmp_path_factory):
    need("bwrap", "unshare", "nsenter", "ip", "mount", "curl")
    with open_internet(tmp_path_factory.mktemp("internet")) as made:
        (made.site / "hello").write_text(HELLO)
        yield made


def asking(command, *hosts, **options):
    return {"command": command, "hosts": hosts, **options}


def test_only_a_listed_host_and_port_is_reached(rig, internet):
    rig.configure(sandbox={"hosts": ["Files.test", "other.test:8080", "*.wild.test"]})
    reached = ["http://files.test", "https://FILES.test.", "other.test:8080", "https://a.wild.test"]
    refused = ["other.test", "files.test:8080", "wild.test", "11.0.0.1"]
    *results, tunnel, around = internet.play(
        rig,
        *(f"{CURL} {each}/hello" for each in reached + refused),
        f"{CURL} https://other.test/hello",
        f"{CURL} --noproxy '*' files.test/hello",
    )
    assert results[:4] == [HELLO] * 4
    for host, result in zip(refused, results[4:], strict=True):
        assert f'options={{"hosts":["{host}"]}}' in result
    assert "403" in tunnel
    assert "connect" in around


def test_an_address_that_is_not_public_must_be_named(rig, internet):
    outcomes = [
        ("mirror.lab.test", ["mirror.lab.test"], HELLO),
        ("10.9.0.1", ["10.9.0.1"], HELLO),
        ("localhost:8080", ["localhost:8080"], HELLO),
        ("127.0.0.1:8080", ["127.0.0.1:8080"], HELLO),
        ("link.test", ["link.test", "169.254.9.9"], HELLO),
        ("inner.wild.test", ["*.wild.test"], '"hosts":["inner.wild.test"]'),
        ("loop.wild.test", ["*.wild.test"], "not a public address (loopback)"),
        ("loop.wild.test", ["loop.wild.test", "127.0.0.1:8080"], "not a public address (loopback)"),
        ("link.test", ["link.test"], "not a public address (link-local)"),
        ("localhost", ["localhost:8080"], "localhost is not an allowed host"),
        ("--noproxy '' 127.0.0.1", [], "127.0.0.1 is not an allowed host"),
        ("absent.test", ["absent.test"], "absent.test cannot be resolved"),
        ("files.test:81", ["files.test:81"], "files.test:81 is allowed, but cannot be reached"),
    ]
    results = internet.play(rig, *(asking(f"{CURL} {to}/hello", *h) for to, h, _ in outcomes))
    for (*case, expected), result in zip(outcomes, results, strict=True):
        assert expected in result, case


def test_a_host_approved_once_is_closed_to_a_job_and_to_the_next_command(rig, internet):
    fetch = f"{CURL} files.test/hello"
    job = f"until [ -e go ]; do sleep 0.02; done; {fetch} > part; mv part job"
    approved = f"touch go; until [ -e job ]; do sleep 0.02; done; {fetch}"
    _, during, after, no_password = internet.play(
        rig,
        {"command": job, "background": True},
        asking(approved, "files.test"),
        fetch,
        asking(fetch + ' --proxy "${http_proxy#*@}"', "files.test"),
    )
    assert during.startswith(HELLO)
    assert "not an allowed host" in rig.text("job")
    assert "not an allowed host" in after
    assert "needs the name and the password" in no_password


def test_a_refusal_is_told_to_the_command_that_met_it(rig, internet):
    job = f"until [ -e go ]; do sleep 0.02; done; {CURL} other.test > part; mv part job"
    _, waiting, refused = internet.play(
        rig,
        {"command": job, "background": True},
        "touch go; until [ -e job ]; do sleep 0.02; done; echo done",
        f"{CURL} files.test > /dev/null",
    )
    assert "other.test is not an allowed host" in rig.text("job")
    assert waiting.split("\n")[0] == "done"
    assert "[sandbox]" not in waiting
    assert "[sandbox] files.test is not an allowed host" in refused


def test_commands_share_a_loopback_that_is_not_the_machines(rig, internet):
    rig.put({"hello": "hello from the job"})
    wait = f"{CURL} --retry 99 --retry-delay 1 --retry-connrefused"
    _, by_address, by_name, machines, descriptors, powers = internet.play(
        rig,
        {"command": f"{sys.executable} -m http.server 8080", "background": True},
        f"{wait} 127.0.0.1:8080/hello 2> /dev/null",
        f"{CURL} localhost:8080/hello $(uname -n):8080/hello",
        f"{CURL} 127.0.0.1/hello",
        "ls -l /proc/*/fd",
        "ip link set lo down",
    )
    assert (by_address, by_name) == ("hello from the job", "hello from the job" * 2)
    assert "Failed to connect" in machines
    assert not any(kind in descriptors for kind in ("net:[", "user:[", "socket:["))
    assert "not permitted" in powers


RAW_CLIENT = r"""
import base64, os, socket, sys, urllib.parse
url = urllib.parse.urlsplit(os.environ["http_proxy"])
login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
with socket.create_connection((url.hostname, url.port)) as proxy:
    for line in sys.argv[1:]:
        head = f"{line} HTTP/1.1\r\nHost: other.test\r\n"
        if not line.startswith("GET /"):
            head += f"Proxy-Authorization: Basic {login}\r\n"
        proxy.sendall(f"{head}\r\n".encode())
    proxy.shutdown(socket.SHUT_WR)
    print(proxy.makefile().read())
"""


def test_each_request_on_a_connection_is_judged_and_rewritten(rig, internet):
    rig.configure(sandbox={"hosts": ["files.test"]})
    rig.put({"raw.py": RAW_CLIENT})
    raw = f"{sys.executable} raw.py"
    odd = ["'GET ftp://files.test/'", "'CONNECT files.test'", "'GET http://0x7f.1/'", "nonsense"]
    kept_alive, tunnelled, huge, silent, *malformed = internet.play(
        rig,
        f"{raw} 'GET http://files.test/headers' 'GET http://other.test/hello'",
        f"{raw} 'CONNECT files.test:80' 'GET /hello'",
        f'{raw} "GET http://files.test/$(printf %0130000d 0)" | head -c 99',
        f"{CURL} files.test/silent",
        *(f"{raw} {each}" for each in odd),
    )
    first, _, second = kept_alive.partition("HTTP/1.1 403")
    assert "Host: files.test" in first
    assert "proxy" not in first.lower()
    assert "other.test is not an allowed host" in second
    assert HELLO in tunnelled
    assert huge.startswith("HTTP/1.1 431")
    assert "gave no HTTP response" in silent
    assert [each[:12] for each in malformed] == ["HTTP/1.1 400"] * len(odd)


def test_bodies_are_streamed_whole_and_many_connections_take_turns(rig, internet):
    rig.configure(sandbox={"hosts": ["files.test"]})
    (internet.site / "big").write_bytes(data := os.urandom(20_000_000))
    first_line = "import urllib.request as r; print(r.urlopen('http://files.test/endless').read(5))"
    many = "--parallel --parallel-immediate --parallel-max 300 'files.test/hello?[1-300]'"
    results = internet.play(
        rig,
        f"{CURL} files.test/big | sha256sum | cut -c-16",
        f"{CURL} https://files.test/big | sha256sum | cut -c-16",
        f"head -c 5000000 /dev/zero | {CURL} --data-binary @- files.test",
        f"head -c 5000000 /dev/zero | {CURL} -X POST -T - files.test",
        f'{sys.executable} -c "{first_line}"',
        f"{CURL} -H 'Connection: close' {many} 2> /dev/null | grep -o hello | wc -l",
    )
    digest = hashlib.sha256(data).hexdigest()[:16]
    assert results == [digest, digest, "got 5000000", "got 5000000", "b'first'", "300"]


@pytest.mark.parametrize(
    "proxy", ["http://{}:3128", "https://{}:3129", "socks5h://{}"], ids=["http", "tls", "socks"]
)
def test_the_sites_proxy_is_used_and_its_password_kept(rig, internet, proxy):
    rig.configure(sandbox={"hosts": ["far.test", "mirror.lab.test"]})
    url = proxy.format(f"me:{quote(PASSWORD)}@proxy.lab.test")
    *fetched, unlisted, variables = internet.play(
        rig,
        *(f"{CURL} {each}/hello" for each in ("far.test", "https://far.test", "mirror.lab.test")),
        f"{CURL} files.test/hello",
        "cat /proc/*/environ | grep -ac 'proxy[.]lab'; true",
        **dict.fromkeys(("ALL_PROXY", "https_proxy", "PIP_PROXY", "npm_config_proxy"), url),
        no_proxy=".lab.test",
    )
    assert fetched == [HELLO] * 3
    assert "not an allowed host" in unlisted
    assert variables == "0"
    wrong = proxy.format("me:made-up-and-wrong@proxy.lab.test")
    (refused,) = internet.play(rig, f"{CURL} far.test/hello", ALL_PROXY=wrong)
    assert "password" in refused
    assert "(ALL_PROXY)" in refused
    assert "made-up" not in refused


def test_pip_and_uv_install_with_one_approval(rig, internet):
    need("uv")
    wheel = "tiny-1.0-py3-none-any.whl"
    with zipfile.ZipFile(internet.site / wheel, "w") as archive:
        archive.writestr("tiny.py", "print(42)")
        about = "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        archive.writestr("tiny-1.0.dist-info/METADATA", about)
        archive.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("tiny-1.0.dist-info/RECORD", "")
    (page := internet.site / "simple/tiny/index.html").parent.mkdir(parents=True)
    page.write_text(f'<a href="https://files.pythonhosted.org/{wheel}">{wheel}</a>')
    pip = f"{sys.executable} -m pip install --disable-pip-version-check"
    uv = f"{shutil.which('uv')} --no-config pip install --python {sys.executable}"
    results = internet.play(
        rig,
        asking(f"{pip} --target by-pip tiny", "https://PyPI.org/simple/"),
        asking(f"{uv} --target by-uv tiny", "pypi.org"),
        PIP_CONFIG_FILE=os.devnull,
    )
    assert sorted(each.parent.name for each in rig.project.glob("*/tiny.py")) == [
        "by-pip",
        "by-uv",
    ], results


def test_git_and_cmake_fetch(rig, internet):
    need("git", "cmake", "make")
    rig.commit({"lib/answer.txt": "42\n"})
    rig.git("clone", "--bare", ".", str(internet.site / "lib.git"))
    rig.git("--git-dir", str(internet.site / "lib.git"), "update-server-info")
    rig.git("archive", "-o", str(internet.site / "lib.tar"), "HEAD")
    lists = f"""cmake_minimum_required(VERSION 3.24)
        project(demo NONE)
        include(FetchContent)
        FetchContent_Declare(cloned GIT_REPOSITORY https://files.test/lib.git GIT_TAG main)
        FetchContent_Declare(packed URL https://files.test/lib.tar
            TLS_VERIFY ON TLS_CAINFO {internet.authority})
        FetchContent_MakeAvailable(cloned packed)"""
    rig.put({"CMakeLists.txt": lists})
    rig.git("config", "credential.helper", f"store --file {rig.project}/stored")
    results = internet.play(
        rig,
        asking("git clone -q http://files.test/lib.git copy", "files.test"),
        asking("git ls-remote https://files.test/lib.git main", "files.test"),
        asking("cmake -B build", "files.test"),
    )
    fetched = ("copy/lib", "build/_deps/cloned-src/lib", "build/_deps/packed-src")
    assert [(rig.project / each / "answer.txt").exists() for each in fetched] == [True] * 3, results
    assert "refs/heads/main" in results[1]
    assert not (rig.project / "stored").exists()


@pytest.mark.parametrize("nsenter", [None, "#!/bin/sh\necho not here; exit 1\n"])
def test_without_a_shared_namespace_commands_run_and_hosts_are_explained(rig, internet, nsenter):
    (programs := rig.root / "bin").mkdir()
    for name in ("bwrap", "env", "bash", "true", "git", "rmdir", "curl", "unshare"):
        (programs / name).symlink_to(shutil.which(name))
    if nsenter:
        (programs / "nsenter").write_text(nsenter)
        (programs / "nsenter").chmod(0o755)
    plain, fetch = internet.play(
        rig, "echo 42", asking(f"{CURL} files.test/hello", "files.test"), PATH=str(programs)
    )
    assert plain == "42"
    assert ("nsenter failed (not here)" if nsenter else "nsenter is not installed") in fetch


def test_a_malformed_host_in_the_settings_is_reported(rig):
    rig.serve(sandbox={"hosts": ["pypi.org", "https://me:made-up@files.test/simple"]})
    said = rig.quire("run", "Go.", expect=2).stderr
    assert "`files.test/simple` is not a host" in said
    assert "made-up" not in said
