"""llama.cpp's two default ports, each time in a network of its own."""

import json
import os
import subprocess
import sys

import pytest
from support.folders import TESTS
from support.rig import need

pytestmark = pytest.mark.system

SCENE = """
import asyncio, json, subprocess, sys
from support.server import Server, says
from quire.models.servers import discover
from quire.settings.paths import Paths

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
for port, is_llama in json.loads(sys.argv[1]):
    server = Server(says(str(port)), port=port)
    if is_llama:
        server.pages["/v1/models"] = {"data": [{"id": "m", "owned_by": "llamacpp"}]}
subprocess.run([sys.executable, "-m", "quire", "run", "--target", "llamacpp", "Go."], check=True)
for target, _ in asyncio.run(discover(Paths.from_environment(), seconds=60)):
    print(target.id, target.url)
"""
OLD, NEW = "http://127.0.0.1:8080", "http://127.0.0.1:9931"


@pytest.mark.parametrize(
    ("ports", "printed"),
    [
        ({9931: True}, ["9931", f"llamacpp {NEW}"]),
        ({8080: True}, ["8080", f"llamacpp {OLD}"]),
        ({8080: False, 9931: True}, ["9931", f"llamacpp {NEW}"]),
        ({8080: True, 9931: True}, ["8080", f"llamacpp {OLD}", f"llamacpp-9931 {NEW}"]),
    ],
)
def test_a_server_is_found_and_used_at_either_port(rig, ports, printed):
    need("unshare", "ip")
    done = subprocess.run(
        ["unshare", "-rn", sys.executable, "-c", SCENE, json.dumps(list(ports.items()))],
        env=os.environ | {"PYTHONPATH": str(TESTS)},
        cwd=rig.project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == printed, done.stderr
