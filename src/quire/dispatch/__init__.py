"""Sending work to workers: recipes, plans and their runner, nodes, and the tools for it all."""

from typing import Any

from quire.models.job_models import register_opener


def _open_job_model(*arguments: Any) -> Any:
    from quire.dispatch.serving.model import JobModel

    return JobModel(*arguments).opened()


register_opener(_open_job_model)
