"""The verb `compare`, which runs policies and selectors on the same traffic."""

from pathlib import Path

from joblib import cpu_count

from wakman.advisor.costs import with_models_costs
from wakman.conf.schema import Compare
from wakman.experiments.comparison import Comparison
from wakman.experiments.evaluation import Agent, make_agent, spec_for
from wakman.experiments.report.tracking import tracking
from wakman.experiments.runs.folder import resumable_folder
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.scenarios import scenarios_of
from wakman.experiments.tabulation import OUTPUTS, Tabulation
from wakman.inputs.traffic import chosen_traffic, suite_of
from wakman.policies.registry import Arm
from wakman.selection import Heuristic
from wakman.selection.registry import make_arms

_WORKLOAD_SEEDS = [0, 1, 2]
_POOL_FACTORS = [0.5, 2.0]


def plan(invocation: Invocation[Compare]) -> tuple[dict[str, Agent], tuple[Arm, ...]]:
    """Return the agents and the arms, which checks them before any traffic is read."""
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
    agents, arms = plan(invocation)
    invocation, traffic = chosen_traffic(invocation)
    invocation = with_models_costs(invocation, traffic)
    settings = invocation.settings
    marks = {arm.name: arm for arm in arms}  # Regret needs every arm, listed or not.
    comparison = Comparison(
        scenarios=scenarios_of(traffic, settings.timing, settings.scenarios),
        seeds=settings.seeds or ([0] if settings.trace else _WORKLOAD_SEEDS),
        agents=agents | marks,
        spec=settings.run_spec().with_replica(guard_seconds=settings.guard_seconds),
        engine=settings.engine,
        extensions=settings.extensions,
        warm_up=settings.warm_up,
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
