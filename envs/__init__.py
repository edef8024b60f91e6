"""The Gymnasium environment `PolicySwitch-v0`, and the engines behind it."""

import gymnasium

from wakman.envs.engine import Engine
from wakman.envs.engines import EngineSettings, make_engine
from wakman.envs.policy_switch import PolicySwitchEnv

__all__ = ["Engine", "EngineSettings", "PolicySwitchEnv", "make_engine"]

gymnasium.register("PolicySwitch-v0", entry_point="wakman.envs:PolicySwitchEnv")
