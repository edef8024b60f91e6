"""The Gymnasium environments, the paired reward, and the types of their arguments."""

import gymnasium

from wakman.cache.layout import Group, Layout, plan_layout
from wakman.cache.tier import CpuTier
from wakman.engines.settings import EngineSettings
from wakman.envs.admission import AdmissionEnv
from wakman.envs.paired import Paired
from wakman.envs.policy_switch import PolicySwitchEnv
from wakman.envs.serving_control import ServingControlEnv
from wakman.traffic.costs import Costs
from wakman.traffic.fleet import Fleet
from wakman.traffic.load import Load, Slo
from wakman.traffic.timing import Timing

__all__ = [
    "AdmissionEnv",
    "Costs",
    "CpuTier",
    "EngineSettings",
    "Fleet",
    "Group",
    "Layout",
    "Load",
    "Paired",
    "PolicySwitchEnv",
    "ServingControlEnv",
    "Slo",
    "Timing",
    "plan_layout",
]

gymnasium.register("PolicySwitch-v0", entry_point="wakman.envs:PolicySwitchEnv")
gymnasium.register("ServingControl-v0", entry_point="wakman.envs:ServingControlEnv")
gymnasium.register("Admission-v0", entry_point="wakman.envs:AdmissionEnv")
