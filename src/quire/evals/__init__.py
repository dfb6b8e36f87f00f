"""Evals: suites of tasks that measure an agent, their results, and comparisons of two runs."""
