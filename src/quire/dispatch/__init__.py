"""Sending work to workers: recipes, plans, their scheduler, nodes, and the tools for it."""
