"""Compiles half of the kernels, so that two processes share what both test runs would repeat."""

import sys

from support import POLICIES

from wakman.admission.gate_handle import Gate
from wakman.admission.registry import ADMISSIONS, Admission
from wakman.admission_config import AdmissionConfig
from wakman.api import replay
from wakman.cache.pool import Pool
from wakman.envs import PolicySwitchEnv
from wakman.policies import Arm
from wakman.traffic import Workload, generate
from wakman.vllm.mirror import Mirror

if sys.argv[1:] == ["policies"]:
    for name in reversed(POLICIES):
        Pool(64, 16, Arm(name))
    gate = Gate(Pool(64, 16, Arm("lru")).compiled, 1, AdmissionConfig())
    for name in ADMISSIONS:
        gate.switch(Admission(name))
else:
    env = PolicySwitchEnv(Workload(seconds=60), ["lru"])
    env.reset(seed=0)
    env.step(0)
    replay(generate(Workload(seconds=60), 0), timing="batched")
    Mirror(Pool(64, 16, Arm("lru")))
