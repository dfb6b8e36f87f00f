"""Recognising secrets, by their values and by their shapes, and taking them out of text."""
