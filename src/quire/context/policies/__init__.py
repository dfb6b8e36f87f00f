"""Eviction policies, a module each: `age_horizon.py` is the policy `age-horizon`.

A module defines `select`, and may define `carry`, `SUMMARY_TAIL` and `MARKER`; see
`EvictionPolicy`. A policy never writes, reads a clock or calls a model.
"""

from importlib import import_module

from quire.context.eviction import EvictionChoice, EvictionPolicy
from quire.context.units import full_marker

NONE = EvictionPolicy("none", lambda _: EvictionChoice())


def load_policy(name: str) -> EvictionPolicy:
    """Return the policy with one of the names in `settings.schema.POLICY_NAMES`."""
    module = import_module(f"{__name__}.{name.replace('-', '_')}")
    carry = getattr(module, "carry", None)
    recent = getattr(module, "SUMMARY_TAIL", 1.0)
    return EvictionPolicy(
        name, module.select, carry, recent, getattr(module, "MARKER", full_marker)
    )
