"""The Gymnasium environments, the paired reward, and the types of their arguments."""

from typing import Any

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

ENVS: dict[str, Any] = {
    "PolicySwitch-v0": PolicySwitchEnv,
    "ServingControl-v0": ServingControlEnv,
    "Admission-v0": AdmissionEnv,
}

for _name, _class in ENVS.items():
    gymnasium.register(_name, entry_point=f"wakman.envs:{_class.__name__}")
