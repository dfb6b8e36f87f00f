"""Quire as an installed agent of Harbor. This runs in Harbor's process, outside the container."""

import asyncio
import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec
from harbor.agents.agent_auth_resolution import ModelConnectionSpec
from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.agents.options import InstalledAgentOptions
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext, ModelUsage
from harbor.models.trajectories import Trajectory
from ruamel.yaml import YAML

from quire.core.errors import UsageError
from quire.core.records import new_id
from quire.core.version import VERSION
from quire.evals.harbor.atif import to_atif
from quire.evals.harbor.trial import EVENTS, TrialOrder, trial_settings
from quire.evals.harbor.wheel import write_wheel

_STOP_SECONDS = 20


class QuireAgent(BaseInstalledAgent):  # type: ignore[misc]
    """Installs this Quire in a task's container, runs one turn, and reports it."""

    capabilities = AgentCapabilities(
        atif=True, base_url=True, native_config=True, native_web_tools=True, reasoning_effort=True
    )
    options_model = InstalledAgentOptions
    MODEL_CONNECTION = ModelConnectionSpec(
        api_key_destination_names={"default": "QUIRE_API_KEY"},
        base_url_destination_names={"default": None},
    )
    INSTALL = "/installed-agent/quire"

    @staticmethod
    def name() -> str:
        return "quire"

    def version(self) -> str:
        return VERSION

    async def install(self, environment: BaseEnvironment) -> None:
        self._order("")  # a mistake should show before the slow part
        await self.ensure_system_dependencies(environment, ("bash", "curl", "git"))
        await self.exec_as_root(environment, f"mkdir -p {self.INSTALL}")
        with tempfile.TemporaryDirectory() as folder:
            await asyncio.to_thread(write_wheel, Path(folder))
            for script in Path(__file__).parent.glob("*.sh"):
                shutil.copy(script, folder)
            await environment.upload_dir(folder, self.INSTALL)
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        await self.exec_as_root(environment, f"bash {self.INSTALL}/install.sh {python}")

    async def run(
        self, instruction: str, environment: BaseEnvironment, context: AgentContext
    ) -> None:
        folder = f"{self.INSTALL}/trial-{new_id()}"
        user = (await environment.exec("id -u")).stdout.split()[-1]
        await self.exec_as_root(environment, f"mkdir -m 700 {folder}")
        # Not by `env`, which Harbor puts on Docker's command line.
        with tempfile.TemporaryDirectory() as local:
            order = Path(local, "order.json")
            order.write_bytes(msgspec.json.encode(self._order(instruction)))
            await environment.upload_file(order, f"{folder}/order.json")
        await self.exec_as_root(environment, f"chown -R {shlex.quote(user)} {folder}")
        words = [f"{self.INSTALL}/run.sh", f"{self.INSTALL}/venv/bin/python", folder]
        try:
            command = shlex.join(["bash", *words, str(self.environment_logs_dir)])
            await self.exec_as_agent(environment, command)
        except asyncio.CancelledError:
            # At its time limit Harbor only stops waiting, and Quire would work on during the tests.
            wait = f"for _ in $(seq {_STOP_SECONDS}); do [ -s status ] && break; sleep 1; done"
            await environment.exec(f"cd {folder} && touch stop && {wait}")
            raise

    def populate_context_post_run(self, context: AgentContext) -> None:
        log = self.logs_dir / EVENTS
        if not (log.is_file() and (found := to_atif(log.read_bytes(), self.model_name))):
            return
        trajectory = Trajectory.model_validate(found | {"session_id": self.session_id})
        (self.logs_dir / "trajectory.json").write_text(json.dumps(trajectory.to_json_dict()))
        totals = trajectory.final_metrics
        context.n_input_tokens = totals.total_prompt_tokens
        context.n_cache_tokens = totals.total_cached_tokens
        context.n_output_tokens = totals.total_completion_tokens
        context.cost_usd = totals.total_cost_usd
        # Harbor would add up the steps, which leave out workers and summaries.
        usage = ModelUsage(**context.model_dump(include=set(ModelUsage.model_fields)))
        context.model_usage = {self.model_name: usage}
        context.metadata = trajectory.extra

    def _order(self, instruction: str) -> TrialOrder:
        source = self.config_source
        own = (YAML(typ="safe").load(source) if isinstance(source, Path) else source) or {}
        if not (isinstance(own, dict) and isinstance(own.get("target", {}), dict)):
            raise UsageError("`config` and its `target` must be mappings of Quire's settings.")
        connection, web = self.model_connection, not self.options.disable_web_search
        return TrialOrder(
            self.render_instruction(instruction),
            trial_settings(self.model_name or "", connection.execution_base_url, web, own),
            connection.api_key,
            self.options.reasoning_effort,
        )
