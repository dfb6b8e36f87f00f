"""Sending work to workers: recipes, plans and their runner, nodes, and the tools for it all."""
