"""wakman compare: run policies and selectors on the same traffic.

workload=NAME     paper20 (the default), coding-agents, drift, ablations, random, small, a mix
                  such as 70-0-30, a .yaml, or serving: the benchmark's suite, with its own pools,
                  costs and loads, and by default timing=batched and arms=serving
trace=PATH        a file or folder in place of a workload, read as `wakman analyze --help` tells
skip_bad_rows=true  leave out the rows of a log that cannot be used, and count them
block_size=N      tokens a block; 16 for a workload, and inferred for a trace
replies=HOW       intact or rewritten: whether a reply comes back as it was generated
agents=[A,B]      policies, selectors, belady, infinite, oracle, or paths of selector files; in
                  batched timing also EVICTION+ADMISSION, such as return_time+reserve
arms=SET          what selectors choose from: all (the default), classic, paper, serving, or a list
max_hold=S        after this wait, no admission policy lets a later request go first (300)
seeds=[0,1,2]     a workload gives a trace for each
warm_up=SHARE     leave this first part of the requests out of the hit rate (0)
guard_seconds=N   the guard's patience with auto and the learned selectors (0 for no guard)
cache=NAME        full (the default), paper, or a model's layout: qwen3.5, nemotron3, kimi-k3,
                  gemma4, gpt-oss, deepseek-v4 or llama4
model=PATH        or any model's, from its folder, its config.json or `wakman doctor --json`
cache.tokens=N    the pool's usable size, for each group (524288); or cache.blocks, cache.gib or
                  cache.gib_per_gpu, as `wakman analyze --help` tells
cache.cpu_tokens=N  a CPU tier, or cache.cpu_gib with a model; it evicts as the pool does, or by
                  cache.cpu_policy=NAME
fleet.replicas=N  that many of the pool and tier, each with its own selector; recordings of several
                  replicas are then routed anew
fleet.router=NAME cache_aware (the default), cache_aware_fixed_ties, sticky, sticky_least_loaded
                  or round_robin
timing=NAME       paced (the default), serial, or batched: vLLM's steps, and users who wait
timing.costs=NAME in batched timing, what a step takes: reference, a preset or a costs.json;
                  a model needs these, or a recording to fit them to, or
gpu=NAME          its GPUs, such as h100 or a100-80gb, with cache.tensor_parallel_size of them
max_model_len=N   the server's context, if it is not the model's own
load.users=N      N users go through the conversations, which seeds other than 0 shuffle
load.scale=X      or conversations start X times as often
load.seconds=S    when the run ends; turns count from load.warm_up_seconds (0) until then
load.timeout=S    clients hang up if no token comes by then, and send again load.retries (2) times
slo.ttft=S        a good turn gets its first token within this many seconds (5)
engine=NAME       sim (the default), vllm (with engine.model=MODEL, a real model) or server
engine.url=URL    of that server, whose cache is emptied for each run
pool_factors=[X]  other pool sizes, for the report's curve on the first trace ([0.5,2] or none)
parameters.N.K=V  a parameter of the policy or selector named N
extensions=[F]    Python files that register policies, selectors, features or workloads
experiment=NAME   named settings, or a .yaml file of them
workers=N         processes for the simulator, or jobs of a sweep at once (one a core)
wandb=MODE        disabled (the default), offline or online
report=false      write no report.html
out=DIR           for results.csv and report.html (a new folder in runs/)
overwrite=true    replace an earlier run in that folder; without it, an unfinished one is resumed

With --multirun, KEY=A,B runs a job for each value.
"""

from pathlib import Path

from joblib import cpu_count

from wakman.conf.schema import Compare
from wakman.experiments.comparison import Comparison
from wakman.experiments.evaluation import Agent, make_agent, spec_for
from wakman.experiments.report.tracking import tracking
from wakman.experiments.runs.folder import resumable_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.scenarios import scenarios_of
from wakman.experiments.tabulation import OUTPUTS, Tabulation
from wakman.policies.registry import Arm
from wakman.scripts.inputs.traffic import chosen_traffic, suite_of
from wakman.selection import Heuristic
from wakman.selection.registry import make_arms

_WORKLOAD_SEEDS = [0, 1, 2]
_POOL_FACTORS = [0.5, 2.0]


def plan(invocation: Invocation[Compare]) -> tuple[dict[str, Agent], tuple[Arm, ...]]:
    settings = invocation.settings
    arms = make_arms(settings.arms, settings.parameters, settings.agents)
    agents = {name: make_agent(name, arms, settings.parameters) for name in settings.agents}
    for name, agent in agents.items():
        if isinstance(agent, Heuristic) and "slo_ttft" not in settings.parameters.get(name, {}):
            agent.slo_ttft = settings.slo.ttft
    spec = settings.run_spec()
    for agent in [*agents.values(), *arms]:
        spec_for(agent, spec)
    return agents, arms


def run(invocation: Invocation[Compare]) -> Path:
    settings = invocation.settings
    agents, arms = plan(invocation)
    marks = {arm.name: arm for arm in arms}  # Regret needs every arm, listed or not.
    comparison = Comparison(
        scenarios_of(chosen_traffic(invocation), settings.timing),
        settings.seeds or ([0] if settings.trace else _WORKLOAD_SEEDS),
        agents | marks,
        settings.run_spec().with_replica(guard_seconds=settings.guard_seconds),
        settings.engine,
        settings.extensions,
        settings.warm_up,
    )
    factors, suite = settings.pool_factors, suite_of(settings)
    if factors is None:  # Other pools run by default only where they add little time.
        is_cheap = (
            settings.report
            and settings.engine.name == "sim"
            and not (settings.trace or suite or comparison.spec.replica.tier)
        )
        factors = _POOL_FACTORS if is_cheap else []
    tabulation = Tabulation(comparison, settings.agents, list(marks), suite)
    with (
        resumable_folder(invocation, OUTPUTS) as folder,
        tracking(settings.wandb, folder.path, "compare", invocation.values) as tracker,
    ):
        tabulation.run(folder, settings.workers or cpu_count(), factors)
        tabulation.finish(folder, tracker, settings.report)
    return folder.path
