"""The serving benchmark: the CPU time of a weightless vLLM, with the plugin and without it."""

import gc
import hashlib
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from wakman.control.registry import Registry
from wakman.control.settings import Settings
from wakman.engines.settings import EngineSettings, make_engine
from wakman.engines.spec import ReplicaConfig, RunSpec
from wakman.engines.vllm_engine import VllmEngine
from wakman.errors import WakmanError
from wakman.scripts.benchmarks.race import Race
from wakman.traffic import Trace
from wakman.vllm.plugin import Plugin

POOL_BLOCKS = 100_000
TIMED_SECONDS = 300.0
_FILL_STEP_SECONDS = 30.0
_SLICE_SECONDS = 1.0
ADMITTING = ("lru+reserve", "return_time+reserve")
"""The shadows of `arms=serving`, and a gate that is asked however light the load."""


def race(trace: Trace, settings: Settings, repeats: int) -> Race:
    """Each run fills the pool untimed. The two kinds take turns to go first.

    A shared machine's speed changes from one run to the next by more than the plugin costs. So each
    run's time is scaled to the mean speed of a fixed piece of work, which is timed within it.
    """
    with closing(make_engine(EngineSettings("vllm"))) as engine:
        assert isinstance(engine, VllmEngine)
        run = _Run(engine, trace, settings)
        start = run.seconds_to_fill()
        costs = np.empty((2, repeats, 2))
        for repeat in range(repeats):
            for plugged in (False, True) if repeat % 2 else (True, False):
                costs[int(plugged), repeat] = run.cost(plugged, start)
        switch, call = run.stalls(start)
    seconds, yardsticks = costs[..., 0], costs[..., 1]
    stock, ours = yardsticks / yardsticks.mean() / seconds
    note = (
        f"{settings.selector} against stock; in plain CPU time the ratio is "
        f"{seconds[0].sum() / seconds[1].sum():.3f}; the longest switch took {1000 * switch:.1f} "
        f"ms, and the longest call to a policy {1000 * call:.1f} ms"
    )
    return Race(ours, stock, "requests a CPU second", note)


class _Run:
    def __init__(self, engine: VllmEngine, trace: Trace, settings: Settings) -> None:
        self._engine, self._trace, self._settings = engine, trace, settings
        self._registry = Registry(settings)

    def seconds_to_fill(self) -> float:
        self._reset()
        seconds = 0.0
        while self._engine.pool_hooks.pool.table.history.evictions[0] == 0:
            seconds += _FILL_STEP_SECONDS
            self._engine.advance(seconds)
            if seconds + TIMED_SECONDS > self._trace.arrival[-1]:
                raise WakmanError("this traffic ends too soon after it fills the serving pool")
        return seconds

    def cost(self, plugged: bool, start: float) -> tuple[float, float]:
        """The CPU seconds for a request, and those for a yardstick that ran between its steps."""
        engine, yardsticks = self._engine, []
        with closing(self._begin(plugged)) as plugin:
            self._advance(plugin, start)
            gc.collect()
            # The engine spends time on making up prompts, and a server would not.
            before = time.process_time() - engine.scripting_seconds
            for until in np.arange(start, start + TIMED_SECONDS, _SLICE_SECONDS):
                engine.advance(until)
                yardsticks.append(_yardstick())
            self._advance(plugin, start + TIMED_SECONDS)
            seconds = time.process_time() - engine.scripting_seconds - before - sum(yardsticks)
            if plugged:
                _check(plugin)
        first, end = self._trace.arrival.searchsorted([start, start + TIMED_SECONDS])
        return seconds / float(end - first), float(np.mean(yardsticks))

    def stalls(self, start: float) -> tuple[float, float]:
        """The longest switch between any two policies, and the longest call to one."""
        with closing(self._begin(plugged=True)) as plugin:
            self._advance(plugin, start)
            hooks, calls, switches = plugin.pool_hooks, [0.0], [0.0]
            assert hooks is not None
            queue = self._engine.vllm.cache_manager.block_pool.free_block_queue
            queue.popleft_n = _timed(queue.popleft_n, calls)
            for name in ("_claimed", "_stored", "_released"):
                setattr(hooks, name, _timed(getattr(hooks, name), calls))
            switch = _timed(plugin.control, switches)
            policies = list(self._registry.policies)
            order = [name for a in policies for b in policies if a < b for name in (a, b, a)]
            for index, name in enumerate(order, 1):
                switch({"policy": name}, lambda: False)
                self._advance(plugin, start + TIMED_SECONDS * index / len(order))
            _check(plugin)
        return max(switches), max(calls)

    def _reset(self) -> None:
        self._engine.reset(
            self._trace, RunSpec(ReplicaConfig(POOL_BLOCKS * self._trace.block_size))
        )

    def _begin(self, plugged: bool) -> Plugin:
        self._reset()
        self._engine.detach()
        plugin = Plugin(clock=self._engine.clock)
        if plugged:
            vllm = self._engine.vllm
            plugin.start(
                vllm.cache_manager, self._settings, self._registry, scheduler=vllm.scheduler
            )
        return plugin

    def _advance(self, plugin: Plugin, until: float) -> None:
        self._engine.advance(until)
        if plugin.worker:
            plugin.worker.catch_up()


def _check(plugin: Plugin) -> None:
    if plugin.mode != "managing" or plugin.status()["shed_requests"]:
        raise WakmanError(f"the plugin did not do all its work: {plugin.reason or 'it shed some'}")


def _timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments, **keywords)
        seconds.append(time.perf_counter() - started)
        return result

    return timed


def _yardstick() -> float:
    """The CPU seconds for a fixed piece of Python, of the kind that a scheduler runs."""
    started = time.thread_time()
    seen: dict[bytes, tuple[int, str]] = {}
    for number in range(300):
        key = hashlib.sha256(repr((number, [*range(16)])).encode()).digest()
        seen[key] = min(number, len(seen)), f"{number:x}"
    sorted(seen.values(), key=lambda value: value[1])
    return time.thread_time() - started
