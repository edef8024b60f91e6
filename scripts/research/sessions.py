"""Runs an agent on real conversations of coding agents, at the load of the README's figures."""

from functools import cache
from typing import NamedTuple

from wakman.admission_config import AUTO, AdmissionConfig
from wakman.cache.tier import CpuTier
from wakman.display.rows import Row
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.traffic import read_trace
from wakman.traffic.conversations import with_turns
from wakman.traffic.load import Load
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace

REPORTED, TUNING = "traces/weka/sessions.jsonl.gz", "traces/weka/sessions-tuning.jsonl.gz"
FITTED = "llama-3.1-70b-h100-sxm-fp8-tp4"
POOL_TOKENS = 1_048_576


class Setting(NamedTuple):
    users: int
    costs: str = "reference"
    tier_pools: int = 0
    hours: int = 2
    """A sixth of two hours is warm-up, and a quarter of a longer run."""
    trace: str = REPORTED


class Contender(NamedTuple):
    agent: str
    max_hold: float | str = AUTO
    threshold: int = 0
    """The value of vLLM's `--long-prefill-token-threshold`."""


@cache
def trace_at(path: str) -> Trace:
    return with_turns(read_trace(path, replies="rewritten"))


def spec_of(setting: Setting, contender: Contender, seed: int) -> RunSpec:
    seconds = 3600 * setting.hours
    warm_up = seconds / (6 if setting.hours == 2 else 4)
    replica = ReplicaConfig(
        POOL_TOKENS,
        Timing("batched", costs=setting.costs, long_prefill_token_threshold=contender.threshold),
        tier=CpuTier(setting.tier_pools * POOL_TOKENS) if setting.tier_pools else None,
        admission=AdmissionConfig(max_hold=contender.max_hold),
    )
    return RunSpec(
        replica, Load(setting.users, seconds=seconds, warm_up_seconds=warm_up), seed=seed
    )


@cache
def serve(setting: Setting, contender: Contender, seed: int) -> Row:
    """Return the columns of a comparison's `results.csv`."""
    spec = spec_of(setting, contender, seed)
    agent, engine = make_agent(contender.agent, parse_arms("serving")), SimEngine()
    evaluate(agent, engine, trace_at(setting.trace), spec)
    return service_of(engine, spec.load, spec.slo).columns
