"""The place where a higher layer supplies the models of targets with `serve`.

Such a model needs a node and a scheduler, which only `dispatch` knows. Importing that package
registers its opener.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from contextlib import AbstractAsyncContextManager

    from quire.core.events import Listener
    from quire.core.model import Model
    from quire.core.process import Runner
    from quire.models.route import ModelChoice
    from quire.settings.paths import Paths
    from quire.settings.schema import Settings, Target

JobModelOpener: TypeAlias = Callable[
    ["Settings", "ModelChoice", "Target", "Paths", "Runner", "Listener"],
    "AbstractAsyncContextManager[Model]",
]

_opener: JobModelOpener | None = None


def register_opener(opener: JobModelOpener) -> None:
    global _opener
    _opener = opener


def registered_opener() -> JobModelOpener:
    assert _opener, "whatever opens a model has imported quire.dispatch"
    return _opener
