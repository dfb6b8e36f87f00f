"""Wrapping typed text between words, which prompt_toolkit does only between characters."""

import re
from bisect import bisect_right

from prompt_toolkit.formatted_text import fragment_list_to_text
from prompt_toolkit.layout.processors import Processor, Transformation, TransformationInput
from prompt_toolkit.layout.screen import Char

_MAX_LENGTH = 5_000


class WordWrap(Processor):
    """A processor that wraps between words, where prompt_toolkit wraps between characters.

    It pads each row to its end, so that the next word starts a new one.
    """

    def __init__(self, margin: int) -> None:
        self._margin = margin

    def apply_transformation(self, transformation_input: TransformationInput) -> Transformation:
        text = fragment_list_to_text(transformation_input.fragments)
        width = transformation_input.width - self._margin
        if len(text) > _MAX_LENGTH or width < 2:
            return Transformation(transformation_input.fragments)
        shown = ""
        offsets = []
        column = 0
        for word in re.findall(r" |[^ ]+", text):
            sizes = [Char(letter).width for letter in word]
            if column + sum(sizes) > width >= sum(sizes):
                shown = shown + " " * (width - column)
                column = 0
            for letter, size in zip(word, sizes, strict=True):
                offsets.append(len(shown))
                shown = shown + letter
                column = size if column + size > width else column + size
        offsets.append(len(shown))
        return Transformation(
            [("", shown)],
            source_to_display=lambda at: offsets[min(at, len(text))],
            display_to_source=lambda at: max(0, bisect_right(offsets, at) - 1),
        )
