"""Radioactive decay."""

import math


def remaining(years, half_life):
    """Return the fraction of a sample that is left after some years."""
    return 0.5 ** (years / half_life)


def mean_life(half_life):
    """Return the mean lifetime, which is the half-life divided by ln 2."""
    return half_life * math.log(2)
