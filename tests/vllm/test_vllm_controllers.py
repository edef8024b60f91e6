"""Trained controllers in a real, weightless vLLM."""

import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from controllers import CROWD, always_holding, drawn_controller, giving_nan
from plugged import Clock, command, crowd, holding_one, plugged, prompt, run_for, serve, start

from wakman.engines.settings import make_engine
from wakman.envs import ServingControlEnv
from wakman.experiments.evaluation import evaluate
from wakman.selection import save_selector
from wakman.selection.registry import make_selector

pytestmark = pytest.mark.vllm


def test_a_controller_decides_in_vllm_as_in_the_simulator():
    env = ServingControlEnv(CROWD._replace(traffic=CROWD.traffic._replace(seconds=300)))
    env.reset(seed=0)
    _, trace, _, spec = env.episode
    with closing(make_engine("vllm")) as real:
        for controller in (make_selector("learned", ()), drawn_controller()):
            for engine in (simulated := make_engine(), real):
                evaluate(controller, engine, trace, spec)
            assert simulated.stats().held > 20
            assert np.array_equal(simulated.hit_tokens, real.hit_tokens)
            for name in ("admitted", "finished"):
                theirs = real.waiting.progress[name]
                assert simulated.waiting.progress[name] == pytest.approx(theirs, rel=1e-9)


class TestPlugin:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        with start() as vllm:
            yield vllm

    @staticmethod
    def file_of(controller, tmp_path):
        save_selector(controller, tmp_path / "file.safetensors")
        return str(tmp_path / "file.safetensors")

    def test_each_step_steers_the_gate_and_is_no_switch(self, vllm, tmp_path):
        controller = drawn_controller()
        with plugged(vllm, clock := Clock(), selector=self.file_of(controller, tmp_path)) as plugin:
            policy = plugin.admission_hooks.gate.policy
            first = policy.settings.copy()
            assert np.array_equal(policy.weights, controller.scorer) and first[1] != 0.85
            serve(vllm, prompt(1), prompt(2), prompt(1, 6))
            clock.now = 61
            plugin.worker.catch_up()
            status = command(plugin)
            seen = np.float32([status["features"][name] for name in controller.features])
            assert policy.settings[1] == pytest.approx(
                0.85 * 2 ** controller.act(seen)[1], rel=0.01
            )
            assert policy.settings[1] != first[1] and status["switches"] == 0
            command(plugin, policy="return_time+steered")
            plugin.worker.catch_up()
            command(plugin)
            assert policy.settings[1] == 0.85 and not policy.weights.any()

    def test_a_scorer_that_holds_everything_is_under_the_bound(self, vllm, tmp_path):
        file = self.file_of(always_holding(), tmp_path)
        with plugged(vllm, clock := Clock(), selector=file, max_hold=40.0):
            name, clock.now = holding_one(vllm), 39
            assert run_for(vllm) == []
            clock.now = 40
            assert run_for(vllm) == [name]

    def test_a_network_that_gives_nan_fails_no_request(self, vllm, tmp_path):
        file = self.file_of(replace(giving_nan(), step_seconds=0.05), tmp_path)
        with plugged(vllm, time.monotonic, selector=file) as plugin:
            outcomes = crowd(vllm, 200, lambda _: None, clients=16, resets=False)
            assert outcomes["right"] + outcomes["aborted"] == 200
            assert command(plugin)["mode"] == "managing"
            assert plugin.admission_hooks.gate.policy.settings[1] == 0.85
