"""An environment for Harbor that runs commands on this machine, with its `/` in `HOST_ROOT`."""

import asyncio
import os
import re
import shutil
from subprocess import DEVNULL, PIPE, STDOUT

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

ROOT = os.environ["HOST_ROOT"]


def moved(text):
    folders = r"(?<![\w/.-])/(logs|tests|installed-agent|solution|harbor)\b"
    return re.sub(folders, lambda match: ROOT + match[0], str(text))


class Host(BaseEnvironment):
    capabilities = EnvironmentCapabilities()

    @staticmethod
    def type():
        return "host"

    def _validate_definition(self):
        pass

    async def start(self, force_build):
        for name in ("app", "logs/agent", "logs/verifier", "logs/artifacts"):
            os.makedirs(f"{ROOT}/{name}")

    async def stop(self, delete):
        shutil.rmtree(ROOT)

    async def upload_file(self, source_path, target_path):
        shutil.copy(source_path, moved(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, moved(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(moved(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(moved(source_dir), target_dir, dirs_exist_ok=True)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        env = os.environ | (self._merge_env(env) or {})
        streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": STDOUT}
        process = await asyncio.create_subprocess_exec(
            "bash", "-c", moved(command), cwd=f"{ROOT}/app", env=env, **streams
        )
        out, _ = await process.communicate()
        return ExecResult(stdout=out.decode(), return_code=process.returncode)
