"""The verb `train`, which trains a selector and judges it against `auto`."""

import shlex
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from joblib import cpu_count

from wakman.admission_config import admission_of
from wakman.advisor.costs import with_models_costs
from wakman.agents.bandits import BanditSettings
from wakman.agents.evolution import Evolution, EvolutionSettings
from wakman.agents.held_out_curve import HeldOutCurve
from wakman.agents.hold_out import hold_out
from wakman.agents.learner import Update
from wakman.agents.training import Training
from wakman.conf.schema import Train
from wakman.display.rows import to_csv
from wakman.envs import PolicySwitchEnv, ServingControlEnv
from wakman.envs.base import SPEED
from wakman.errors import WakmanError
from wakman.experiments.comparison import Comparison
from wakman.experiments.evaluation import Agent
from wakman.experiments.report.cautions import costs_facts, extrapolations, warn
from wakman.experiments.report.tracking import tracking
from wakman.experiments.runs.folder import (
    CHECKPOINT,
    EPISODES,
    RunFolder,
    find_selector,
    remove_files,
    resumable_folder,
)
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.provenance import provenance
from wakman.experiments.scenarios import scenarios_of
from wakman.experiments.tabulation import OUTPUTS, Tabulation
from wakman.inputs.pool import is_pool_given
from wakman.inputs.telling import tell
from wakman.inputs.traffic import chosen_traffic, open_keys, suite_of
from wakman.policies.registry import LRU, Arm, names_admission
from wakman.selection import Auto, LearnedSelector, load_selector
from wakman.selection.registry import make_arms
from wakman.traffic import Trace, Workload
from wakman.traffic.reading.reader import LoadedTraffic
from wakman.traffic.reading.replicas import in_sequence
from wakman.traffic.scenario import Scenario

_UPDATES = "updates.csv"
_PART_SEEDS = [0, 1, 2, 3, 4]
_SELECTORS_SPREAD, _CONTROLLERS_SPREAD = 3.0, 1.25
_EPISODE_SECONDS = 3600.0
_MINUTES = 7.0  # With the reading and the judging, a run on a trace then takes under ten.

_Judged = dict[int, list[Scenario]]
"""The scenarios that each judging seed is run on."""


def plan(invocation: Invocation[Train]) -> tuple[Arm, ...]:
    """Return the arms, which checks them and the reward before any traffic is read."""
    settings = invocation.settings
    if isinstance(settings.agent, BanditSettings) and settings.reward in (
        "hit_rate",
        "lead_on_best",
    ):
        raise WakmanError(f"a bandit learns hits from reward=lead alone, not {settings.reward}")
    if settings.steers and settings.reward not in (None, SPEED):
        raise WakmanError(f"a controller learns from reward=speed alone, not {settings.reward}")
    if isinstance(settings.agent, EvolutionSettings):
        if settings.engine.name != "sim":
            raise WakmanError(f"{settings.agent.name} needs engine=sim, for its thousands of runs")
        if settings.checkpoint_steps:
            raise WakmanError(f"{settings.agent.name} saves each generation; drop checkpoint_steps")
    return make_arms(settings.arms, settings.parameters, [])


def run(invocation: Invocation[Train]) -> Path:
    arms = plan(invocation)
    invocation, whole = chosen_traffic(invocation)
    invocation = with_models_costs(invocation, whole)
    settings = invocation.settings
    traffic, judged = _split_traffic(invocation, whole)
    training = _training(invocation, traffic, arms, judged)
    # The run may overwrite its own `init`, so that is read now.
    init = load_selector(find_selector(settings.init)) if settings.init else None
    with (
        resumable_folder(invocation, [CHECKPOINT, EPISODES, _UPDATES, *OUTPUTS]) as folder,
        tracking(settings.wandb, folder.path, "train", invocation.values) as tracker,
    ):
        checkpoint = folder.path / CHECKPOINT
        if folder.resumes and _is_of(checkpoint, folder):
            training.resume(checkpoint)
        for episode in training.episodes:
            tracker.log_episode(episode)
        for update in training.updates:
            tracker.log_update(update._asdict())
        training.run(checkpoint, tracker.log_episode, lambda new: tracker.log_update(new._asdict()))
        for name, points in training.curves().items():
            tracker.log_curve(name, points)
        folder.write(EPISODES, to_csv(training.counts, training.episodes))
        folder.write(_UPDATES, to_csv(Update._fields, map(Update._asdict, training.updates)))
        if training.rejected:
            print(f"{training.rejected:,} requests were too large for their pool or the model.")

        selector = training.selector()
        facts: dict[str, Any] = {"seed": settings.seed, "steps": training.steps_taken}
        facts |= {"learner": settings.agent.name, "reward": _reward_of(settings, arms)}
        tracker.log_selector(selector)
        longest = 0 if settings.engine.keeps_own_time else training.longest_tokens
        if judged:
            tabulation = _judging(settings, selector, init, arms, judged)
            tabulation.run(folder, settings.workers or cpu_count())
            if isinstance(whole, LoadedTraffic):
                facts |= {"held_out": settings.hold_out, "assumed": _assumed(invocation, whole)}
            report = tabulation.finish(folder, tracker, settings.report, longest, **facts)
        else:
            remove_files(folder.path, OUTPUTS)  # An overwritten run may have been judged.
            facts |= costs_facts(settings.timing, longest) if longest else {}
            folder.record(**facts, **tracker.facts())
            warn(extrapolations([facts]))
    if not judged:
        print(
            "Trained, and not judged. Keep auto, the default, until `wakman compare` on other "
            f"traffic shows that {shlex.quote(str(checkpoint))} does better."
        )
    elif report.verdicts[0].is_better:
        print(f"Trained. Next: wakman export run={shlex.quote(str(folder.path))} out=FILE")
    return folder.path


def _assumed(invocation: Invocation[Train], traffic: LoadedTraffic) -> list[str]:
    """Return the keys that a verdict on a user's trace needs, and that nothing has told."""
    settings, given = invocation.settings, invocation.given
    is_told = traffic.replicas[0].cache_tokens or settings.engine.url
    has_pool = is_pool_given(invocation) or (is_told and "cache" not in given)
    has_costs = settings.timing.costs != "reference" or "timing.costs" in given
    known = {"cache.tokens": has_pool, "timing.costs": has_costs or not settings.timing.batched}
    guessed = open_keys(traffic, settings.load.users)
    return [key for key, is_known in known.items() if not is_known] + guessed


def _split_traffic(
    invocation: Invocation[Train], traffic: LoadedTraffic | Workload
) -> tuple[Trace | Workload, _Judged]:
    """Return what to train on and what to judge on. A workload draws new traffic for both."""
    settings = invocation.settings
    seeds = list(dict.fromkeys(settings.judge_seeds))
    if isinstance(traffic, Workload):
        if "hold_out" in invocation.given:
            raise WakmanError("hold_out applies to a trace, and a workload draws new traffic")
        # The suite is for judging, so no learner trains on it.
        judged = dict.fromkeys(seeds, scenarios_of(traffic, names=settings.scenarios))
        return Workload("serving-random") if traffic.suite else traffic, judged
    if settings.scenarios:
        raise WakmanError("scenarios applies to a workload; a trace is judged on what it holds out")
    if not (settings.hold_out and seeds):  # Nothing will be judged.
        return in_sequence(traffic.replicas), {}
    seeds = seeds if "judge_seeds" in invocation.given else _PART_SEEDS
    load = settings.load if settings.timing.batched else None
    if not (split := hold_out(traffic, settings.hold_out, len(seeds), load)):
        lack = "has too few conversations" if load else "is too short"
        raise WakmanError(f"{settings.trace} {lack} to hold a part out; set hold_out=0")
    seen = len(split.training)
    unseen = sum(len(replica.trace) for replica in traffic.replicas) - seen
    whole = ", in whole conversations" if load else ""
    tell(f"Training on the first {seen:,} requests, and judging on the last {unseen:,}{whole}")
    return split.training, dict(zip(seeds, split.parts, strict=False))


def _training(
    invocation: Invocation[Train], traffic: Trace | Workload, arms: tuple[Arm, ...], judged: _Judged
) -> Training | Evolution:
    settings, agent = invocation.settings, invocation.settings.agent
    make_env, reward = partial(_env_of, settings, arms=arms), _reward_of(settings, arms)
    origin = provenance("train", invocation.arguments) | {"fingerprint": invocation.fingerprint}
    run: dict[str, Any] = {"steps": settings.steps, "seed": settings.seed, "provenance": origin}
    unseen = next(iter(judged.values()), None) if settings.trace else traffic
    held_out = make_env(unseen).episodes if unseen and reward == SPEED else None
    training: Training | Evolution
    if isinstance(agent, EvolutionSettings):
        if settings.trace:
            agent = replace(agent, minutes=agent.minutes or _MINUTES)
        episodes, curve = make_env(traffic).episodes, HeldOutCurve(held_out, settings.steps)
        episodes.seconds, workers = _EPISODE_SECONDS, settings.workers or cpu_count()
        training = Evolution(agent, episodes, curve, settings.step_seconds, workers=workers, **run)
    else:
        curve = HeldOutCurve(held_out, settings.steps * settings.step_seconds / _EPISODE_SECONDS)
        run |= {"checkpoint_steps": settings.checkpoint_steps, "held_out": curve}
        training = Training(agent, partial(make_env, traffic), **run)
    if settings.init:
        training.continue_from(find_selector(settings.init))
    return training


def _reward_of(settings: Train, arms: tuple[Arm, ...]) -> str:
    return settings.reward or (
        SPEED if settings.steers or names_admission(arms) else "lead_on_best"
    )


def _env_of(
    settings: Train, traffic: Trace | Workload | list[Scenario], arms: tuple[Arm, ...]
) -> PolicySwitchEnv | ServingControlEnv:
    tokens, spread = settings.cache.tokens, settings.cache_spread or _usual_spread(settings)
    block_size = (traffic[0].traffic if isinstance(traffic, list) else traffic).block_size
    sizes = max(round(tokens / spread), block_size), round(tokens * spread)
    common: dict[str, Any] = {
        "cache_tokens": tokens if suite_of(settings) else sizes,
        "timing": settings.timing,
        "engine": settings.engine,
        "step_seconds": settings.step_seconds,
        "layout": settings.cache.layout(),
        "load": replace(settings.load, warm_up_seconds=0.0),
        "tier": settings.cache.tier(settings.parameters),
        **asdict(admission_of(settings)),
    }
    if settings.steers:
        return ServingControlEnv(traffic, **common)
    common |= {"reward": _reward_of(settings, arms), "shadow_tokens": settings.shadow_tokens}
    return PolicySwitchEnv(traffic, arms, slo=settings.slo, **common)


def _usual_spread(settings: Train) -> float:
    if settings.engine.name != "sim":  # vLLM must restart for each new size.
        return 1
    return _CONTROLLERS_SPREAD if settings.steers else _SELECTORS_SPREAD


def _is_of(checkpoint: Path, folder: RunFolder) -> bool:
    """Tell whether the checkpoint is this run's, and not left over from one that it overwrote."""
    stored = checkpoint.exists() and load_selector(checkpoint).provenance.get("fingerprint")
    return stored in (folder.fingerprint, folder.invocation.fingerprint)


def _judging(
    settings: Train,
    selector: LearnedSelector,
    init: LearnedSelector | None,
    choices: tuple[Arm, ...],
    judged: _Judged,
) -> Tabulation:
    """Set the selector against `auto` and its arms, on traffic that episodes never draw."""
    arms = {arm.name: arm for arm in ([LRU] if settings.steers else choices)}
    agents: dict[str, Agent] = {settings.agent.name: selector, "auto": Auto(choices), **arms}
    if settings.steers and init:
        agents["init"] = init
    comparison = Comparison(
        next(iter(judged.values())),
        list(judged),
        agents,
        settings.run_spec(),
        extensions=settings.extensions,
        parts=list(judged.values()) if settings.trace else (),
    )
    return Tabulation(comparison, list(agents), list(arms), suite_of(settings))
