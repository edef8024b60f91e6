"""Batched timing in the simulator: steps and their times, users who wait, and what is counted."""

import json
import math
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium.utils.env_checker import check_env
from stepping import SECOND_A_STEP, SMALL, strangers, times
from support import ROOT, read_csv, spec_of, tangled_trace, trace_of, with_random_turns

from wakman import WakmanError, api
from wakman.cache.events import PREEMPT
from wakman.engines.sim_engine import SimEngine
from wakman.envs import Costs, Load, PolicySwitchEnv, Timing
from wakman.experiments.evaluation import evaluate, make_agent
from wakman.experiments.service import service_of
from wakman.policies.registry import parse_arms
from wakman.traffic import Turns, Workload
from wakman.traffic.costs import REFERENCE, costs_json, load_costs
from wakman.traffic.load import Slo


def served(trace, timing=SECOND_A_STEP, tokens=4096, load=None, seed=0, agent="lru"):
    engine = SimEngine()
    evaluate(
        make_agent(agent, parse_arms("paper")),
        engine,
        trace,
        spec_of(tokens, timing, load=load, seed=seed),
    )
    return engine


def columns(engine, load, ttft=5.0, warm_up=0.0):
    return service_of(engine, load, Slo(ttft), warm_up).columns


def write_chats(path, count=50):
    """Conversations of five turns, with a request each second."""
    rows = [
        {"timestamp": 1000 * at, "input_length": 16 * (at % 5 + 1), "output_length": 9}
        | {"hash_ids": [10 * (at // 5) + block for block in range(at % 5 + 1)]}
        for at in range(count)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


class TestSteps:
    def test_a_step_takes_the_time_of_the_formula(self):
        costs = Costs(step=1, weights=30, per_token=2, per_pair=0.5, per_context=0.25)
        timing = Timing("batched", costs=costs, max_num_seqs=4, max_num_batched_tokens=16)
        engine = served(strangers([0, 0], [20, 6], [3, 1]), timing)
        first = 1 + 2 * 16 + 0.5 * 16 * 8
        second = 1 + 30 + 0.5 * (4 * (16 + 2) + 6 * 3) + 0.25 * 16
        decodes = (1 + 30 + 0.25 * 20) + (1 + 30 + 0.25 * 21)
        assert times(engine, "admitted") == [0, first]
        assert times(engine, "first_token") == [first + second] * 2
        assert times(engine, "finished") == [first + second + decodes, first + second]

    def test_experts_and_latency_add_their_time(self):
        costs = Costs(0, 1, 0, 0, 0, experts=8, expert_share=0.5, latency=100)
        engine = served(strangers([0], [2], [2]), Timing("batched", costs=costs))
        assert (times(engine, "first_token"), times(engine, "finished")) == ([107], [112])

    @pytest.mark.parametrize(("contention", "seconds"), [(0, 4), (0.5, 5), (1, 7)])
    def test_reading_and_computing_slow_each_other(self, contention, seconds):
        timing = Timing("batched", costs=Costs(0, 3, 1, 0, 0, contention=contention))
        assert times(served(strangers([0], [4], [1]), timing), "finished") == [seconds]

    def test_a_small_chunk_attends_as_a_whole_tile_does(self):
        costs = Costs(1, 0, 0, per_pair=1, per_context=0, least_chunk=8)
        timing = Timing("batched", costs=costs, max_num_seqs=1, max_num_batched_tokens=16)
        engine = served(strangers([0], [18], [2]), timing)
        assert times(engine, "finished") == [(1 + 16 * 8) + (1 + 8 * 16 + 2 * 1) + 1]

    def test_context_costs_more_in_a_large_batch(self):
        costs = Costs(1, 0, 0, 0, per_context=1, large_batch=1, per_large_context=2)
        engine = served(strangers([0, 0], [4, 4], [4, 6]), Timing("batched", costs=costs))
        together = 1 + sum(1 + 3 * 2 * context for context in (4, 5, 6))
        assert times(engine, "finished") == [together, together + (1 + 7) + (1 + 8)]

    def test_a_hit_spares_its_prefill(self):
        trace = trace_of("abcdef", "abcdef", gap=1000.0)
        engine = served(trace, Timing("batched", costs=Costs(0, 0, 1, 0, 0)))
        assert engine.first_token_seconds.tolist() == [25, 1]

    def test_a_request_waits_for_a_seat(self):
        timing = replace(SECOND_A_STEP, max_num_seqs=2)
        engine = served(strangers([0, 0, 0], [4, 4, 4], [3, 9, 1]), timing)
        assert times(engine, "admitted") == [0, 0, 3]

    def test_a_request_waits_until_its_whole_prompt_fits(self):
        timing = replace(SECOND_A_STEP, max_num_seqs=2, max_num_batched_tokens=5)
        engine = served(strangers([0, 0], [4, 30], [3, 1]), timing, tokens=32)
        assert times(engine, "admitted") == [0, 3]

    def test_the_newest_is_preempted_and_computes_again(self):
        engine = SimEngine()
        engine.reset(strangers([0, 0], [4, 4], [12, 8]), spec_of(16, SECOND_A_STEP))
        records = engine.advance(math.inf).records
        assert records[records["kind"] == PREEMPT][["time", "request"]].tolist() == [(5, 1)]
        assert times(engine, "finished") == [12, 15]
        assert columns(engine, Load())["prefill_tokens"] == 4 + 4 + 8

    @pytest.mark.parametrize("seed", range(3))
    def test_stopping_often_changes_nothing(self, seed):
        """A stop ends a run of plain steps, so this also sets those against whole steps."""
        trace = with_random_turns(tangled_trace(seed, 100), seed)
        timing = Timing("batched", costs={"per_context": 1e-5}, max_num_batched_tokens=256)
        whole, stopped = served(trace, timing, 768), SimEngine()
        stopped.reset(trace, spec_of(768, timing))
        while not stopped.done:
            stopped.advance(np.nextafter(stopped.next_time, np.inf))
        assert stopped.waiting.progress.tolist() == whole.waiting.progress.tolist()


class TestUsers:
    def test_a_turn_follows_its_reply_and_a_join_follows_the_last_of_its_replies(self):
        trace = strangers(
            [2, 3, 3, 3, 4],
            [4] * 5,
            [3, 2, 10, 1, 1],
            previous=[-1, 0, 0, 1, 0],
            pause=[0, 1, 2, 5, 7],
            awaited_by=[-1, -1, 4, 4, -1],
        )
        engine = served(trace)
        assert times(engine, "sent") == [2, 6, 7, 13, 24]
        assert times(engine, "finished") == [5, 8, 17, 14, 25]

    def test_a_rejected_turn_holds_up_nobody(self):
        trace = strangers([0, 1, 2], [4, 99, 4], [2, 2, 2], [-1, 0, 1], [0, 1, 1])
        engine = served(trace, tokens=32)
        assert times(engine, "sent") == [0, 3, 4]
        found = columns(engine, Load())
        assert (found["requests"], found["rejected"], found["turns"]) == (3, 1, 2)

    def test_a_scale_starts_conversations_sooner_and_keeps_their_pauses(self):
        trace = strangers([0, 40, 80], [4] * 3, [1] * 3, [-1, 0, -1], [0, 30, 0])
        assert times(served(trace, load=Load(scale=4)), "sent") == [0, 31, 20]

    def test_a_recordings_requests_are_sent_when_they_reached_the_server(self):
        trace = replace(strangers([0, 9], [4, 4], [1, 1]), waited_seconds=[0, 4])
        assert times(served(trace), "sent") == [0, 5]

    def test_conversations_are_inferred_where_a_trace_does_not_tell_them(self):
        trace = trace_of("abcd", "wxyz", "abcdef", output_tokens=50, gap=5.0)
        engine = served(trace)
        assert times(engine, "sent")[2] == pytest.approx(50 + 10 - 0.2 - 50 * 0.02)

    def test_users_take_the_conversations_in_order_and_then_again_under_new_hashes(self):
        trace = trace_of("ab", "cd", "ef", "abg", "cdh", "efi", extra_tokens=1)
        trace = replace(trace, turns=Turns([-1, -1, -1, 0, 1, 2], [0, 0, 0, 28, 2, 2], [-1] * 6))
        engine = served(trace, load=Load(users=2, seconds=30))
        assert engine.clients.sources[:10].tolist() == [0, 3, 1, 4, 2, 5, 0, 3, 1, 4]
        assert times(engine, "sent")[:8] == [0, 29, 10, 13, 14, 17, 18, math.inf]
        assert times(engine, "user")[:7] == [0, 0, 1, 1, 1, 1, 1]
        assert engine.hit_tokens[:7].tolist() == [0, 8, 0, 8, 0, 8, 0]

    def test_other_seeds_shuffle_the_conversations(self):
        trace, load = with_random_turns(tangled_trace(0), 0), Load(users=2, seconds=50)
        orders = [
            served(trace, load=load, seed=seed).clients.sources[:9].tolist()
            for seed in (0, 1, 1, 2)
        ]
        assert orders[0][0] == 0 and orders[0] != orders[1] == orders[2] != orders[3]

    @pytest.mark.parametrize("seed", range(40))
    def test_users_never_run_out_of_conversations(self, seed):
        rng = np.random.default_rng(seed)
        trace = with_random_turns(tangled_trace(seed, 12), seed, pause=rng.choice([0, 0.1, 50]))
        costs = Costs(0.01, *(10.0 ** rng.uniform(-7, -2, 4)), latency=rng.choice([0, 0.1]))
        load = Load(users=int(rng.choice([1, 3, 50])), seconds=rng.choice([5, 200]))
        engine = served(trace, Timing("batched", costs=costs), 400, load)
        progress = engine.waiting.progress
        assert np.isinf(progress["sent"]).any()
        starts = progress[engine.trace.turns.previous == -1]
        assert len(set(starts["user"][starts["sent"] < np.inf])) <= load.users

    def test_the_infinite_pool_holds_every_lap(self):
        trace, load = with_random_turns(tangled_trace(1, 30), 1), Load(users=20, seconds=3000)
        found, ample = (
            served(trace, tokens=tokens, load=load, agent=agent)
            for agent, tokens in (("infinite", 16), ("lru", 10**7))
        )
        assert len(found.trace) > 5 * len(trace)
        assert found.hit_tokens.tolist() == ample.hit_tokens.tolist()


class TestCounting:
    def test_turns_count_if_they_finish_in_the_window_and_waits_count_if_cut_short(self):
        timing = replace(SECOND_A_STEP, max_num_seqs=1)
        load = Load(seconds=20, warm_up_seconds=3)
        trace = strangers([0, 1, 1, 2, 4, 30], [4] * 6, [2, 5, 9, 50, 1, 1])
        found = columns(served(trace, timing, load=load), load)
        assert (found["turns"], found["good_turns"], found["output_tokens"]) == (2, 1, 14)
        assert found["ttft_mean"] == np.mean([2, 7, 15, 16]) and found["ttft_max"] == 16
        assert (found["seconds"], found["tpot_mean"], found["overloaded"]) == (17, 1, 1)

    def test_a_warm_up_by_share_shortens_the_seconds_too(self):
        trace = strangers(list(range(0, 100, 10)), [4] * 10, [10] * 10)
        found = columns(served(trace), Load(), warm_up=0.5)
        assert found["seconds"] == 50 and found["turns"] in (5, 6)

    def test_a_held_out_part_has_its_own_throughput(self, tmp_path):
        settings = {"agent": "linucb", "arms": "paper", "steps": 4, "workers": 1, "report": False}
        trace = write_chats(tmp_path / "log", 200)
        table = api.train(trace=trace, timing="batched", out=tmp_path / "run", **settings).table()
        rows = [row for row in table if row["agent"] == "lru"]
        # Twelve conversations make five parts, and each part is served five times over.
        assert [row["turns"] for row in rows] == [75, 75, 50, 50, 50]
        assert [round(row["seconds"]) for row in rows] == [57, 57, 52, 52, 52]

    def test_users_who_would_start_too_late_are_told_of(self, tmp_path, capsys):
        api.compare(out=tmp_path, timing="batched", load={"users": 99, "seconds": 60}, **SMALL)
        assert "only 6 of the 99 start within 60 s" in capsys.readouterr().err

    def test_a_short_run_generates_no_more_than_it_needs(self):
        for users, seconds in {None: 60, 4: 28_800}.items():
            load, workload = Load(users, seconds=60), Workload("coding-agents")
            assert load.applied_to(workload, SECOND_A_STEP)[0].seconds == seconds

    def test_a_recording_brings_its_servers_limits(self, tmp_path):
        trace = ROOT / "tests" / "samples" / "recording-v2.rec"
        settings = {"timing": "batched", "timing.max_num_seqs": 2, "agents": ["lru"]}
        api.compare(trace=trace, arms=["lru"], report=False, out=tmp_path, **settings)
        timing = yaml.safe_load((tmp_path / "config.yaml").read_text())["timing"]
        assert (timing["max_num_seqs"], timing["max_num_batched_tokens"]) == (2, 2048)

    def test_an_overloaded_analysis_says_so_first(self, tmp_path, capsys):
        settings = {"timing": "batched", "timing.costs": {"step": 2}, "timing.max_num_seqs": 1}
        settings |= {"cache.tokens": 2048, "time_unit": "ms"}
        run = api.analyze(write_chats(tmp_path / "log"), out=tmp_path / "run", **settings)
        printed, page = capsys.readouterr().out, (run.path / "report.html").read_text()
        assert printed.startswith("Overloaded")
        assert page.index("Overloaded") < page.lower().index("admission") < page.index("modelled")

    def test_a_user_who_finished_nothing_has_the_fewest_turns(self):
        trace = strangers([0, 0, 0, 0], [4] * 4, [1, 1, 500, 1], [-1, 0, -1, 2])
        load = Load(users=2, seconds=13)
        found = columns(served(trace, load=load), load)
        assert found["turns"] == 4 and found["fewest_turns"] == 0

    def test_compare_gains_its_columns_in_batched_timing_alone(self, tmp_path):
        crowded = {"load.scale": 30, "timing.max_num_seqs": 1}
        paced, light, heavy = (
            api.compare(out=tmp_path / str(index), **SMALL | more).table()[0]
            for index, more in enumerate(
                [{}, {"timing": "batched"}, {"timing": "batched", **crowded}]
            )
        )
        assert "turns" not in paced and paced["ttft_mean"] is None
        assert light["good_turns"] == light["turns"] > 50 and not light["overloaded"]
        assert heavy["turns"] > 3 * light["turns"] and heavy["overloaded"]
        assert heavy["ttft_p50"] <= heavy["ttft_p90"] <= heavy["ttft_p99"] <= heavy["ttft_max"]
        assert light["prefill_tokens"] == light["prompt_tokens"] - light["hit_tokens"]

    def test_a_run_is_not_resumed_under_other_costs_in_the_same_file(self, tmp_path):
        settings = SMALL | {"timing": "batched", "timing.costs": tmp_path / "costs.json"}
        prints = set()
        for costs in (REFERENCE, REFERENCE.scaled(2)):
            (tmp_path / "costs.json").write_text(costs_json(costs))
            run = api.compare(out=tmp_path / "run", overwrite=True, **settings)
            prints.add((run.record["fingerprint"], run.table()[0]["ttft_mean"]))
        assert all(len(set(values)) == 2 for values in zip(*prints, strict=True))

    @pytest.mark.parametrize(
        ("settings", "words"),
        [
            ({"load.users": 2}, "load.users needs timing=batched"),
            ({"slo.ttft": 2}, "slo.ttft needs timing=batched"),
            ({"timing.max_num_seqs": 2}, "timing.max_num_seqs needs timing=batched"),
            *(
                ({"timing": "batched", **settings}, words)
                for settings, words in [
                    ({"load.users": 0}, "load.users must be from 1"),
                    ({"load.users": 2, "load.scale": 2}, "not both"),
                    ({"load.scale": math.inf}, "load.scale must be above 0"),
                    ({"load.warm_up_seconds": 600}, "leaves nothing of a run of 600 s"),
                    ({"load.seconds": 0.01, "load.users": 2}, "no turn finished"),
                    ({"load.users": 2, "workload.mixes": ["100-0-0"]}, "needs conversations"),
                    ({"load.users": 99, "load.seconds": 1e7, "workload.rate": 0.001}, "limits"),
                    ({"timing.max_num_batched_tokens": 8}, "max_num_seqs must be from 1 to"),
                    ({"timing.costs": "h900"}, "unknown costs 'h900'; choose from: reference"),
                    ({"timing.costs": "a.json", "timing.costs.step": 1}, "the reference costs"),
                    ({"agents": ["belady"]}, "belady needs the order"),
                ]
            ),
        ],
    )
    def test_a_mistake_is_named(self, settings, words, tmp_path):
        with pytest.raises(WakmanError, match=words):
            api.compare(out=tmp_path, **SMALL | settings)

    @pytest.mark.parametrize(("users", "tolerance"), [(8, 0.05), (16, 0.15), (24, 0.05)])
    def test_the_collapse_is_that_of_vllm(self, public_traces, users, tolerance, tmp_path):
        rows = read_csv(public_traces / "vllm-overload.csv")
        real = next(row for row in rows if (row["mode"], row["users"]) == ("stock", str(users)))
        settings = {"trace": public_traces / "weka" / "sessions.jsonl.gz", "replies": "rewritten"}
        settings |= {"timing": "batched", "cache": {"tokens": 1_048_576}, "report": False}
        load = {"users": users, "seconds": 7200, "warm_up_seconds": 1200}
        run = api.compare(agents=["lru"], arms=["lru"], load=load, out=tmp_path, **settings)
        (ours,) = run.table()
        assert ours["turns"] == pytest.approx(int(real["turns"]), rel=tolerance)
        assert ours["hit_rate"] == pytest.approx(float(real["hit_rate"]), abs=0.6 * tolerance)
        assert ours["overloaded"] == (users > 8)


class TestCostsFile:
    def test_it_comes_back_as_written_also_with_a_byte_order_mark(self, tmp_path):
        costs = REFERENCE._replace(experts=0.1, expert_share=0.2, fitted_context=9000)
        (tmp_path / "costs.json").write_text(costs_json(costs, source="x"), encoding="utf-8-sig")
        assert load_costs(tmp_path) == load_costs(str(tmp_path / "costs.json")) == costs

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            *(({"per_pair": bad}, "per_pair must be finite") for bad in (-1, math.nan, math.inf)),
            *(({"step": bad}, "step must be finite") for bad in ("1", None, True, 10**400)),
            ({"step": 0, "weights": 0, "per_token": 0}, "must take some time"),
            ({"expert_share": 2}, "1 at most"),
            ({"per_tokens": 1}, "unknown cost"),
            ({"format_version": 3}, "upgrade wakman"),
            ({"format": "other"}, "no costs file"),
        ],
    )
    def test_a_bad_one_is_refused(self, change, words, tmp_path):
        path = tmp_path / "costs.json"
        path.write_text(json.dumps(json.loads(costs_json(REFERENCE)) | change))
        with pytest.raises(WakmanError, match=words):
            Timing("batched", costs=path)


class TestEnvironment:
    def make(self, **more):
        traffic = Workload("coding-agents", length_scale=0.05, block_size=16, seconds=600)
        return PolicySwitchEnv(traffic, "paper", 32_768, "batched", load=Load(users=8), **more)

    def test_it_keeps_gymnasiums_contract(self):
        check_env(self.make(), skip_render_check=True)

    def test_an_episode_with_no_seed_draws_again_until_it_has_requests(self):
        thin = Workload("coding-agents", length_scale=0.05, seconds=100)  # Most draws are empty.
        env = PolicySwitchEnv(thin, "paper", 32_768, "batched")
        env.np_random = np.random.default_rng(0)
        for _ in range(8):
            env.reset()
            assert len(env.engine.trace)
        with pytest.raises(WakmanError, match="made no request"):
            env.reset(options={"traffic": Workload("coding-agents", seconds=1e-6)})

    def test_rewards_sum_to_the_hit_rate_and_the_episode_ends_with_the_load(self):
        env = self.make(render_mode="rgb_array")
        env.reset(seed=0)
        steps = [env.step(0) for _ in range(20)]
        assert [truncated for *_, truncated, _ in steps] == [False] * 19 + [True]
        info, engine = steps[-1][-1], env.engine
        assert sum(step[1] for step in steps) == pytest.approx(info["hit_rate"])
        assert info["hit_tokens"] == engine.hit_tokens.sum() > 0 and info["turns"] > 50
        assert (
            info["prompt_tokens"]
            == engine.trace.prompt_tokens[engine.clients.arrival < np.inf].sum()
        )
        assert info["ttft_mean"] > 0 and env.render().ndim == 3

    def test_a_rejected_prompt_is_a_miss_once_it_has_been_sent(self):
        trace = trace_of("ab", "abcdefghijkl", "ab", "mnopqrstuvwx", gap=40.0)
        env = PolicySwitchEnv(trace, "paper", 32, "batched")
        env.reset(seed=0)
        steps = [env.step(0) for _ in range(3)]
        assert [info["rejected"] for *_, info in steps] == [0, 1, 1]
        share = env.engine.hit_tokens.sum() / trace.prompt_tokens[:3].sum()
        assert sum(step[1] for step in steps) == pytest.approx(share) and share > 0

    def test_users_stay_no_longer_than_an_episode(self):
        trace = strangers([0, 0], [4, 4], [9, 9], [-1, 0], [0, 20])
        env = PolicySwitchEnv(trace, "paper", 64, "batched", load=Load(2), episode_seconds=60)
        env.reset(seed=0)
        assert [env.step(0)[3] for _ in range(2)] == [False, True]

    def test_it_refuses_a_warm_up(self):
        with pytest.raises(WakmanError, match="leave out warm_up_seconds"):
            PolicySwitchEnv(timing="batched", load=Load(warm_up_seconds=5))

    def test_a_load_needs_batched_timing(self):
        with pytest.raises(WakmanError, match="needs timing=batched"):
            gymnasium.make("wakman.envs:PolicySwitch-v0", load=Load(users=2))

    def test_a_selector_trains_and_a_log_is_analysed(self, tmp_path):
        settings = {"timing": "batched", "cache": {"tokens": 2048}, "workers": 1}
        learning = {"agent": "linucb", "arms": "paper", "steps": 40, "judge_seeds": [0]}
        run = api.train(
            workload="small", load={"users": 5}, out=tmp_path / "train", **settings | learning
        )
        assert all(row["turns"] > 0 for row in run.table())
        settings["timing.costs"] = "reference"
        run = api.analyze(write_chats(tmp_path / "log"), out=tmp_path / "analysis", **settings)
        assert run.record["recommended"]
