"""Opening a model by its route, with no settings."""

from quire.core.process import ignore
from quire.models.adapt.model import SavedAdaptations
from quire.models.connect import open_model
from quire.settings.paths import Paths
from quire.settings.schema import Retry, Target


def opened(route):
    """Use it under the `rig` fixture, since what is learned goes to Quire's cache."""
    target = Target(route.info.target, route.runtime.id, route.url)
    saved = SavedAdaptations(Paths.from_environment(), target, route.info.name)
    return open_model(route, saved, Retry(), ignore)
