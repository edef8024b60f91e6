"""The collapse under coding agents, at a fiftieth of its size."""

from wakman.envs import Load, Timing
from wakman.traffic import Workload
from wakman.traffic.costs import REFERENCE

AGENTS = Workload("coding-agents", length_scale=0.02, block_size=16)
USERS = Load(users=24, seconds=3600, warm_up_seconds=900)
POOL_TOKENS = 18_000
SLOW = REFERENCE._replace(
    step=0.1, weights=0.7, per_token=4e-3, per_pair=3.75e-6, per_context=8.5e-5
)
PACEABLE = Timing(
    "batched",
    costs=SLOW._replace(step=0.01, weights=0.1),
    max_num_seqs=64,
    max_num_batched_tokens=640,
)
"""A full step takes many times as long as one that only decodes, as on a GPU."""
