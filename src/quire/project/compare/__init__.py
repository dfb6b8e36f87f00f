"""Comparing the working tree with a commit: the same outputs, and how much faster."""
