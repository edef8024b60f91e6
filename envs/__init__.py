"""The Gymnasium environment `PolicySwitch-v0`, and the types of its arguments."""

import gymnasium

from wakman.cache.layout import Group, Layout, plan_layout
from wakman.cache.tier import CpuTier
from wakman.engines.settings import EngineSettings
from wakman.envs.policy_switch import PolicySwitchEnv
from wakman.traffic.costs import Costs
from wakman.traffic.fleet import Fleet
from wakman.traffic.load import Load, Slo
from wakman.traffic.timing import Timing

__all__ = [
    "Costs",
    "CpuTier",
    "EngineSettings",
    "Fleet",
    "Group",
    "Layout",
    "Load",
    "PolicySwitchEnv",
    "Slo",
    "Timing",
    "plan_layout",
]

gymnasium.register("PolicySwitch-v0", entry_point="wakman.envs:PolicySwitchEnv")
