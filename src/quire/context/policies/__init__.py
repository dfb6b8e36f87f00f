"""Policies say which units should leave. They never write, read a clock or call a model."""

from quire.context.policies import adaptive, age_horizon, structural
from quire.context.policies.base import EvictionChoice, EvictionPolicy

NONE = EvictionPolicy("none", lambda _: EvictionChoice())

POLICIES = {
    policy.id: policy
    for policy in (
        EvictionPolicy("adaptive-v1", adaptive.select, adaptive.carry, adaptive.SUMMARY_TAIL),
        EvictionPolicy("structural-v1", structural.select),
        EvictionPolicy("age-horizon", age_horizon.select),
    )
}
