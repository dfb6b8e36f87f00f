"""Tool calls that a model wrote as text, because its server did not recognise them."""

from quire.models.text_calls.model import TextCallModel

__all__ = ["TextCallModel"]
