"""Eviction policies, a module each: `age_horizon.py` is the policy `age-horizon`.

A module defines `select`, and may define `carry` and `SUMMARY_TAIL`; see `EvictionPolicy`.
A policy never writes, reads a clock or calls a model.
"""

from importlib import import_module

from quire.context.eviction import EvictionChoice, EvictionPolicy

NONE = EvictionPolicy("none", lambda _: EvictionChoice())


def load_policy(name: str) -> EvictionPolicy:
    """Return the policy with one of the names in `settings.schema.POLICY_NAMES`."""
    module = import_module(f"{__name__}.{name.replace('-', '_')}")
    carry = getattr(module, "carry", None)
    return EvictionPolicy(name, module.select, carry, getattr(module, "SUMMARY_TAIL", 1.0))
