"""`PolicySwitch-v0`, the Gymnasium environment in which an agent switches an engine's policies."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from wakman.admission_config import AdmissionConfig
from wakman.arrays import Float32s, offsets_of
from wakman.cache.layout import FULL, Layout
from wakman.cache.tier import CpuTier
from wakman.engines.base import Engine
from wakman.engines.fleet import FleetControl
from wakman.engines.settings import EngineSettings
from wakman.engines.sim_engine import SimEngine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.envs.base import SPEED, ServingEnv, Transition
from wakman.envs.episodes import Episodes, Traffic
from wakman.envs.progress import Progress, progress_of
from wakman.envs.snapshot import Snapshot
from wakman.errors import WakmanError, require_positive, unknown
from wakman.names import DEFAULT_ARMS, DEFAULT_CACHE_TOKENS
from wakman.policies.registry import Arm, ArmSpec, names_admission, parse_arms
from wakman.selection.base import Selector
from wakman.selection.features import feature_names
from wakman.selection.learned import LearnedSelector, Network
from wakman.selection.monitor import SHADOW_TOKENS, STEP_SECONDS, Monitor
from wakman.selection.pressure import LOAD_FEATURES
from wakman.traffic import Workload
from wakman.traffic.fleet import Fleet
from wakman.traffic.load import Load, Slo
from wakman.traffic.timing import Timing

HIT_REWARDS = ("hit_rate", "lead", "lead_on_best")
SERVICE_REWARDS = (SPEED, "goodput", "throughput")
REWARDS = (*HIT_REWARDS, *SERVICE_REWARDS)
WAIT_CHARGE = 1 / 300


class PolicySwitchEnv(ServingEnv[np.int64]):
    """Choose the eviction and admission policies of an LLM server, step by step, under traffic.

    ## Action

    The action is the index of an arm in `arms`, which governs for the next `step_seconds`. A switch
    drops no block, and the new policy starts warm. In batched timing an arm may name an admission
    policy too. A `fleet` of several replicas takes an array, with an index for each.

    ## Observation

    The observation has the features in `feature_names`, each from -1 to 1. Batched timing adds the
    features of the load. A fleet has a row for each replica, while the rewards and `info` cover all
    replicas together.

    ## Reward

    - `"hit_rate"` is the step's hit tokens over the episode's prompt tokens, so the rewards sum to
      the episode's hit rate.
    - `"lead"` subtracts the hits of a shadow LRU, which leaves the best actions as they are and
      removes most of the noise.
    - `"lead_on_best"` subtracts the hits of whichever arm's shadow has been leading, which removes
      more of the noise.
    - `"speed"`, in batched timing, is the step's change in the logarithm of the users' speed, so
      the rewards sum to the logarithm of the episode's score.
    - `"throughput"`, in batched timing, is the turns that ended in the step.
    - `"goodput"`, in batched timing, counts only the turns whose first token met `slo`.

    In batched timing the episode's prompts depend on the actions, so each of the first three is the
    change in its ratio to the prompts so far, and the sum is the same. So that starving a request
    does not pay, the last two lose `wait_charge` for each second that any request waits beyond the
    SLO, and a turn for each request that starts ahead of one which has waited six minutes.

    ## Episode

    An episode never terminates, and is truncated once the trace has ended and every request has
    been admitted. In batched timing a turn follows its predecessor's reply, `load` sets how many
    users there are and when the episode ends, and the seed of `reset` orders their conversations.

    ## Info

    `info` sums up the episode so far: `seconds`, `prompt_tokens`, `hit_tokens`, `hit_rate`,
    `switches`, and `lead_tokens` and `lead_on_best_tokens`, the hits beyond the two shadows'. It
    also has `scenario`, `cache_tokens`, and `rejected`, the requests that are too large to serve.
    On a server or in batched timing, `ttft_mean` is the mean time to the first token. Batched
    timing adds `turns`, `good_turns`, and `late_seconds` and `overtakes` for the two charges. Hits
    are the GPU pool's, and with a tier `cpu_hit_tokens` counts the tokens that were loaded.

    ## Arguments

    Args:
        traffic: A `Trace` to replay, a `Workload` from which each episode draws a trace, a
            scenario, or a list of those to draw from. The default is `Workload()`. The workloads
            `serving` and `serving-random` bring their own pools, costs and loads.
        arms: The name of a set of arms, or a list of arms or their names.
        cache_tokens: The pool's size, or a range from which each episode draws log-uniformly.
        timing: A `Timing`, or its name: `"serial"`, `"paced"` or `"batched"`.
        engine: An `EngineSettings`, or the name of an engine. The default is the simulator.
        reward: One of the rewards above.
        step_seconds: The seconds of traffic in a step.
        shadow_tokens: The block size of the shadows. Larger blocks are faster and less exact.
        layout: The model's cache groups.
        render_mode: `"rgb_array"` to draw the traffic, hit rate and policies so far.
        episode_seconds: The length of the stretch that each episode draws from a longer trace.
        guard_seconds: How long the hit rate may stay behind LRU's before the guard overrules the
            actions for a while, as in a server. 0 turns it off, and None follows the traffic.
        load: The users of batched timing.
        slo: The limit on the time to first token.
        wait_charge: The turns that a second's wait beyond the SLO costs. 0 turns both charges off.
        tier: A CPU tier, which the arm governs too unless the tier has a policy of its own.
        fleet: The number of replicas, and their router.
        **admission: The settings of admission, such as `max_hold`, the most seconds that an
            admission policy may hold a request.

    Raises:
        WakmanError: If an argument is unknown or out of range, or does not suit the others.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        traffic: Traffic | None = None,
        arms: str | Sequence[ArmSpec] = DEFAULT_ARMS,
        cache_tokens: int | tuple[int, int] = DEFAULT_CACHE_TOKENS,
        timing: Timing | str = "paced",
        engine: Engine | EngineSettings | str = "sim",
        reward: str = "hit_rate",
        step_seconds: float = STEP_SECONDS,
        shadow_tokens: int = SHADOW_TOKENS,
        layout: Layout = FULL,
        render_mode: str | None = None,
        episode_seconds: float | None = None,
        guard_seconds: float | None = 0.0,
        load: Load | None = None,
        *,
        slo: Slo | None = None,
        wait_charge: float = WAIT_CHARGE,
        tier: CpuTier | None = None,
        fleet: Fleet | None = None,
        **admission: Any,
    ) -> None:
        if reward not in REWARDS:
            raise unknown("reward", reward, REWARDS)
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise unknown("render_mode", render_mode, self.metadata["render_modes"])
        require_positive("step_seconds", step_seconds)
        require_positive("wait_charge", wait_charge, or_zero=True)
        self.render_mode = render_mode
        self.arms = parse_arms(arms)
        timing = Timing(timing) if isinstance(timing, str) else timing
        replica = ReplicaConfig(
            timing=timing,
            layout=layout,
            tier=tier,
            admission=AdmissionConfig(**admission),
            guard_seconds=guard_seconds,
        )
        given = {"load": load, "fleet": fleet, "slo": slo}
        parts: dict[str, Any] = {name: part for name, part in given.items() if part is not None}
        spec = RunSpec(replica, **parts)
        if reward in SERVICE_REWARDS and not timing.batched:
            raise WakmanError(f"reward={reward} needs timing=batched, which gives a turn its time")
        traffic = Workload() if traffic is None else traffic
        super().__init__(Episodes(traffic, spec, cache_tokens, episode_seconds), engine)
        self._is_gated = self._gated(spec, self.engine).replica.has_gate
        self.step_seconds, self.shadow_tokens = step_seconds, shadow_tokens
        self.feature_names = (*feature_names(self.arms), *LOAD_FEATURES * self._is_gated)
        rows = [spec.fleet.replicas] * (spec.fleet.replicas > 1)
        self._is_fleet, choices = bool(rows), len(self.arms)
        self.action_space: spaces.Space[Any] = (
            spaces.MultiDiscrete(np.full(rows, choices)) if rows else spaces.Discrete(choices)
        )
        self.observation_space = spaces.Box(-1, 1, (*rows, len(self.feature_names)), np.float32)
        self.reward, self.wait_charge = reward, wait_charge

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float32s, dict[str, Any]]:
        """Start a new episode, with an empty pool.

        Args:
            seed: The seed of later episodes that have none, and of this one. A scenario then has
                the traffic that `compare` gives it for the same seed.
            options: This episode's own `scenario` (a name or an index), `traffic` or
                `cache_tokens`.

        Returns:
            The first observation, and `info`.

        Raises:
            WakmanError: If an option is unknown, or the traffic does not suit the engine.
        """
        self._begin(seed, options)
        self._agents = [
            _Agent(self.arms, self.step_seconds, self.shadow_tokens)
            for _ in range(self.run_spec.fleet.replicas)
        ]
        self._control = FleetControl(self.engine, self._agents, every_step=True)
        if not self.engine.waiting:
            # NumPy takes longer to look up one number than a quiet step takes in all.
            self._arrivals = tuple(self.engine.trace.arrival.tolist())
            self._prompts_before = tuple(offsets_of(self.engine.trace.prompt_tokens).tolist())
        self._admitted_tokens = 0
        self.actions: list[Any] = []
        """The actions of this episode so far."""
        self._policies: list[tuple[float, str]] = []
        self._tokens = dict.fromkeys(HIT_REWARDS, 0)
        self._progress, self._is_ready = Progress(), True
        return self.observation(), self._info()

    def step(self, action: Any) -> Transition:
        """Serve `step_seconds` of traffic under the arm that `action` names.

        Returns:
            The observation, the reward, False, whether the episode is truncated, and `info`.

        Raises:
            WakmanError: If the action is out of range, no episode has begun, or an error cut an
                earlier step short.
        """
        self._check_ready()
        choices, controllers, leaders = self._choices_in(action), self._control.controllers, []
        before, first, self._is_ready = self._earned(), controllers[0], False
        for replica, controller in enumerate(controllers):
            self._agents[replica].action = choices[replica]
            leaders.append(controller.monitor.leader())
            controller.choose()
        if not self._policies or self._policies[-1][1] != first.decision.arm.name:
            self._policies.append((first.now, first.decision.arm.name))
        self._control.run_step()
        self.actions.append(choices if self._is_fleet else choices[0])
        self._is_ready, self.now = True, len(self.actions) * self.step_seconds
        for replica, controller in enumerate(controllers):
            totals, shadow_hits = controller.last_step
            self._admitted_tokens += int(totals.prompt_tokens)
            self._tokens["hit_rate"] += int(totals.hit_tokens)
            self._tokens["lead"] += int(totals.hit_tokens - totals.lru_hits)
            self._tokens["lead_on_best"] += int(totals.hit_tokens - shadow_hits[leaders[replica]])
        reward: float
        if self.engine.waiting:
            self._progress = progress_of(self.engine, first.now, self._progress)
            reward = self._gain_in_speed() if self.reward == SPEED else self._earned() - before
        else:
            reward = (self._earned() - before) / max(self._prompts_before[-1], 1)
        return self.observation(), reward, False, self.engine.done, self._info()

    def observation(self) -> Float32s:
        rows = [each.monitor.observation(self._is_gated) for each in self._control.controllers]
        return np.stack(rows) if self._is_fleet else rows[0]

    def save_state(self) -> Snapshot:
        """Return the episode as it stands, which `restore_state` can go back to many times.

        Raises:
            WakmanError: If the engine is not the simulator, or no episode has begun.
        """
        if not isinstance(self.engine, SimEngine):
            raise WakmanError("only the simulator's state can be saved; use engine=sim")
        self._check_ready()
        constants = [self.episodes, self.traffic, self.episode, *self.engine.constants()]
        if not self.engine.waiting:
            constants += [self._arrivals, self._prompts_before]
        return Snapshot(self, [*constants, self.action_space, self.observation_space])

    def restore_state(self, state: Snapshot) -> tuple[Float32s, dict[str, Any]]:
        """Go back to a saved state, even of another episode, and return its observation and info.

        Raises:
            WakmanError: If this environment did not save the state.
        """
        if not (isinstance(state, Snapshot) and state.root is self):
            raise WakmanError("a state goes back only into the environment that saved it")
        state.restore()
        return self.observation(), self._info()

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if not self._is_ready:
            raise WakmanError("there is no episode to draw; reset first")
        # Imported late, since matplotlib takes as long to load as all the rest.
        from wakman.display.timeline import timeline_picture, timeline_rows

        engine, steps = self.engine, len(self.actions)
        policies, now = self._policies or [(0.0, "lru")], max(steps, 1) * self.step_seconds
        kinds = None if (known := self.episode.kinds) is None else known[engine.clients.sources]
        prompts, hits = engine.trace.prompt_tokens, engine.hit_tokens
        rows = timeline_rows(engine.clients.arrival, prompts, kinds, hits, policies, now, steps)
        return timeline_picture(rows)

    def start(self, engine: Engine) -> None:
        engine.reset(self.episode.trace, self._gated(self.episode.spec, engine))

    def selector_from(self, network: Network, provenance: dict[str, Any]) -> LearnedSelector:
        """Return the selector that acts in a server as this network does here."""
        timing = self.step_seconds, self.shadow_tokens
        return LearnedSelector(self.arms, self.feature_names, *network, *timing, provenance)

    def _gated(self, spec: RunSpec, engine: Engine) -> RunSpec:
        has_load_features = spec.replica.timing.batched and engine.makes_gates
        return spec.with_replica(has_gate=names_admission(self.arms) or has_load_features)

    def _choices_in(self, action: Any) -> list[int]:
        if self._is_fleet:
            if not self.action_space.contains(np.asarray(action)):
                raise WakmanError(
                    f"an action needs an index below {len(self.arms)} for each of the "
                    f"{self.run_spec.fleet.replicas} replicas, not {action!r:.200}"
                )
            return np.asarray(action).tolist()
        return [self._index_in(action, len(self.arms))]

    def _earned(self) -> float:
        """Return the rewards so far. Outside batched timing, they are still in tokens."""
        if self.reward in SERVICE_REWARDS:
            return self._progress.earned(self.reward, self.wait_charge)
        tokens = self._tokens[self.reward]
        return tokens / max(self._prompt_tokens(), 1) if self.engine.waiting else tokens

    def _prompt_tokens(self) -> int:
        if self.engine.waiting:
            return self._admitted_tokens + self._progress.rejected_tokens
        seconds = len(self.actions) * self.step_seconds
        return self._prompts_before[bisect_left(self._arrivals, seconds)]

    def _info(self) -> dict[str, Any]:
        prompt_tokens, progress = self._prompt_tokens(), self._progress
        info = super()._info() | {
            "prompt_tokens": prompt_tokens,
            "hit_tokens": self._tokens["hit_rate"],
            "hit_rate": self._tokens["hit_rate"] / max(prompt_tokens, 1),
            "switches": self._control.switches,
            "lead_tokens": self._tokens["lead"],
            "lead_on_best_tokens": self._tokens["lead_on_best"],
            "rejected": progress.rejected if self.engine.waiting else self.engine.clients.rejected,
        }
        if self.engine.config.tier:
            info["cpu_hit_tokens"] = int(self.engine.cpu_hit_tokens.sum())
        if self.engine.waiting:
            names = ("ttft_mean", "turns", "good_turns", "late_seconds", "overtakes")
            info |= {name: getattr(progress, name) for name in names}
        elif (waits := self.engine.first_token_seconds) is not None:
            known = waits[~np.isnan(waits)]
            info["ttft_mean"] = float(known.mean()) if len(known) else 0.0
        return info


class _Agent(Selector):
    """A selector that passes the action of `step` on to the controller."""

    def __init__(self, arms: tuple[Arm, ...], step_seconds: float, shadow_tokens: int) -> None:
        self.arms, self.step_seconds, self.shadow_tokens = arms, step_seconds, shadow_tokens
        self.action = 0

    def choose(self, monitor: Monitor) -> int:
        return self.action
