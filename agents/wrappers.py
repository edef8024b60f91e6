"""Checks that no wrapper changes a model's observations or actions, so that it can be exported."""

import re
from typing import Any

import numpy as np

from wakman.engines.sim_engine import SimEngine
from wakman.envs.policy_switch import PolicySwitchEnv
from wakman.envs.serving_control import ServingControlEnv
from wakman.envs.snapshot import Snapshot
from wakman.errors import WakmanError

_PLAIN = (
    *("VecNormalize", "VecMonitor", "VecCheckNan", "VecVideoRecorder", "Monitor", "TimeLimit"),
    *("OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
    *("FlattenObservation", "NormalizeReward", "TransformReward", "ClipReward"),
    *("_RewardInPoints", "_StepCallback", "Paired", "ClipAction"),
)
_EXPORTED = (PolicySwitchEnv, ServingControlEnv)
_TRIAL_STEPS = 32


def check_wrappers(vector_env: Any) -> None:
    """Raise unless an exported selector would act as the model does in this SB3 environment."""
    names = []
    while hasattr(vector_env, "venv"):
        names.append(type(vector_env).__name__)
        if names[-1] not in _PLAIN or names.count("VecNormalize") > 1:
            raise _refusal(f"{names[-1]} may change its observations or actions")
        vector_env = vector_env.venv
    env = getattr(vector_env, "envs", [None])[0]
    inner, text = env and env.unwrapped, vector_env.env_method("__str__")[0]
    if "<AdmissionEnv" in text or (env and not isinstance(inner, _EXPORTED)):
        raise WakmanError(
            "cannot export this model: its environment is no PolicySwitch-v0 or ServingControl-v0"
        )
    if isinstance(inner, PolicySwitchEnv) and isinstance(inner.engine, SimEngine):
        _check_by_stepping(env)
    else:  # Steps in this environment cannot be undone, so judge its wrappers by their classes.
        for name in re.findall(r"<(\w+)(?=<(?!\w+-v0>))", text):
            if name not in _PLAIN:
                raise _refusal(f"{name} may change its observations or actions")


def _check_by_stepping(env: Any) -> None:
    """Take some steps through the wrappers, and leave no trace of them."""
    inner: PolicySwitchEnv = env.unwrapped
    if env.action_space != inner.action_space:
        raise _refusal(f"a wrapper in {env} changes its actions")
    state = Snapshot(env)
    try:
        layer = env
        while layer is not inner:
            if type(layer).__name__ == "Monitor":  # SB3's Monitor would log the trial episode.
                layer.results_writer, layer.allow_early_resets = None, True
            layer = layer.env
        observation, is_over = env.reset(seed=0)[0], False
        for step in range(_TRIAL_STEPS):
            if not np.array_equal(observation, inner.observation()):
                raise _refusal(f"a wrapper in {env} changes its observations")
            if is_over:
                break
            action = np.int64(step % len(inner.arms))
            observation, _, terminated, truncated, _ = env.step(action)
            if inner.actions != [*inner.actions[:step], action]:
                raise _refusal(f"a wrapper in {env} changes or repeats its actions")
            is_over = terminated or truncated
    finally:
        state.restore()


def _refusal(cause: str) -> WakmanError:
    return WakmanError(
        f"cannot export this model: {cause}, and a selector file has no place for that; "
        "to normalise observations, use VecNormalize"
    )
