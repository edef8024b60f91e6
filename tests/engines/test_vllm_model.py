"""The real vLLM engine with a real model."""

from contextlib import closing
from itertools import cycle

import numpy as np
import pytest
from plugged import SOAK, command, plugged
from small_model import small_model
from support import PACED, POLICIES, hits, outputs_of, spec_of, tangled_trace

from wakman.cache.events import ADMIT, FINISH
from wakman.engines.settings import make_engine
from wakman.envs import EngineSettings
from wakman.policies import Arm
from wakman.scripts.main import main
from wakman.selection import load_selector
from wakman.traffic.converting.tokens import TokenScript

pytestmark = pytest.mark.vllm

POOL_TOKENS = 24 * 16
TEXT = (
    "A ferry crosses the sound four times a day, and the pilot notes the wind, the tide and the "
    "number of passengers in a green book. In winter the last crossing is dropped, because "
)


class TestEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm():
        options = {"max_num_batched_tokens": 64}  # So that a batch mixes chunks and decoding.
        with closing(
            make_engine(EngineSettings("vllm", small_model(), 50, options=options))
        ) as engine:
            yield engine

    def test_serial_hits_equal_the_simulators(self, vllm):
        trace = tangled_trace(1, count=20)
        found = hits("s3fifo_drain", trace, POOL_TOKENS, engine=vllm).tolist()
        assert vllm.pool_hooks.pool.table.history.evictions[0] > 0 and any(found)
        assert found == hits("s3fifo_drain", trace, POOL_TOKENS).tolist()

    def test_paced_requests_take_the_models_time_and_give_their_scripts(self, vllm, monkeypatch):
        trace = tangled_trace(1, count=2, gap=1000)
        vllm.reset(trace.with_outputs(np.array([3, 3])), spec_of(POOL_TOKENS, PACED))
        outputs = outputs_of(vllm, monkeypatch)
        records = vllm.advance(np.inf).records
        admissions, ends = (records[records["kind"] == kind] for kind in (ADMIT, FINISH))
        assert admissions["time"][0] == 0 and np.all(ends["time"] > admissions["time"])
        replies = [TokenScript(vllm.served).request(index)[1] for index in range(2)]
        assert [output.outputs[0].token_ids for output in outputs] == replies

    def test_the_answers_are_those_of_transformers_cold_and_from_the_cache(self, vllm):
        vllm.reset(tangled_trace(1, count=1), spec_of(POOL_TOKENS, PACED))
        vllm.switch(Arm("arc"))
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from vllm import SamplingParams

        tokenizer = AutoTokenizer.from_pretrained(small_model())
        model = AutoModelForCausalLM.from_pretrained(small_model(), dtype=torch.float32)
        prompts = [tokenizer.encode(text) for text in (TEXT, "Notes. " + TEXT * 2)]
        expected = [
            model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, -8:].tolist()
            for ids in prompts
        ]
        greedy = SamplingParams(temperature=0, max_tokens=8, detokenize=False)
        for cached in (False, True):
            inputs = [{"prompt_token_ids": ids} for ids in prompts]
            outputs = vllm.vllm.llm.generate(inputs, greedy, use_tqdm=False)
            assert [output.outputs[0].token_ids for output in outputs] == expected
            assert [output.num_cached_tokens > 0 for output in outputs] == [cached, cached]

    def test_no_policy_or_switch_changes_a_token(self, vllm, monkeypatch):
        vllm.reset(tangled_trace(1, count=1), spec_of(POOL_TOKENS, PACED))
        vllm.detach()
        engine = vllm.vllm
        engine.clear()
        stock, stock_hits = answers(engine)
        seen = {stock_hits}
        # A real model is slow, and the rotation below has every policy.
        for policy in POLICIES if SOAK else ("lru", "s3fifo_drain", "return_time"):
            with plugged(engine, selector=policy) as plugin:
                tokens, hit_tokens = answers(engine)
                assert tokens == stock and plugin.pool_hooks.pool.table.history.evictions[0] > 0
                seen.add(hit_tokens)
        assert len(seen) > 1 and min(seen) > 0
        turns = cycle(POLICIES)
        with plugged(engine, arms=POLICIES) as plugin:
            assert answers(engine, lambda: command(plugin, policy=next(turns)))[0] == stock
            assert plugin.mode == "managing"

        turns = cycle(["lru+newest(patience=-1)", "return_time+cap(limit=1)"])
        with plugged(engine, arms=[next(turns), next(turns)]) as plugin:
            assert answers(engine, lambda: command(plugin, policy=next(turns)))[0] == stock
            assert command(plugin)["admission"]["held_requests"] > 0

        with plugged(engine, selector="lru+drip(tokens=7)") as plugin:
            gate, paced = plugin.admission_hooks.gate.compiled, []
            assert answers(engine, lambda: paced.append(gate.paced.count()))[0] == stock
            assert any(paced)

        # The control: if a victim kept its hash, a later hit would read another prompt's KV.
        def keep_the_hash(block):
            block.reset_hash()

        with plugged(engine, selector="arc"):
            pool = engine.cache_manager.block_pool
            monkeypatch.setattr(pool, "_maybe_evict_cached_block", keep_the_hash)
            assert answers(engine)[0] != stock


@pytest.mark.gpu
class TestEngineOnGpu(TestEngine):
    @pytest.fixture(scope="class")
    @staticmethod
    def vllm(gpu):
        options = {"max_num_batched_tokens": 64, "max_num_seqs": 16, "dtype": "float32"}
        with closing(
            make_engine(EngineSettings("vllm", small_model(), 50, options=options))
        ) as engine:
            yield engine


def answers(engine, between_steps=lambda: None):
    """Two prompts at a time, of which some return after a scan. Give the tokens and the hits."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, detokenize=False)
    llm, outputs = engine.llm.llm_engine, {}
    for turn, names in enumerate([(0, 1), (0, 2), (3, 4), (5, 6), (0, 1), (6, 0)]):
        for name in names:
            ids = np.random.default_rng(name).integers(100, 20_000, 66).tolist()
            llm.add_request(f"{turn}-{name}", {"type": "token", "prompt_token_ids": ids}, greedy)
        while llm.has_unfinished_requests():
            between_steps()
            outputs |= {output.request_id: output for output in llm.step() if output.finished}
    tokens = {name: output.outputs[0].token_ids for name, output in outputs.items()}
    return tokens, sum(output.num_cached_tokens for output in outputs.values())


def test_ppo_trains_on_the_model(tmp_path):
    engine = ["engine=vllm", f"engine.model={small_model()}", "engine.time_scale=2"]
    traffic = ["workload=small", "workload.seconds=20", "workload.rate=0.6", "cache.tokens=1024"]
    assert (
        main(
            [
                "train",
                "agent=ppo",
                *engine,
                *traffic,
                "step_seconds=10",
                "steps=6",
                "judge_seeds=[]",
                f"out={tmp_path}",
            ]
        )
        == 0
    )
    selector = load_selector(tmp_path / "checkpoint.safetensors")
    assert selector.provenance["steps"] == 6
    assert selector.layers[0].bias.any()  # SB3 starts it at 0.


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("engine.model=./no/such/folder", "could not start"), ("cache.tokens=500000000", "KV cache")],
)
def test_an_engine_that_cannot_start_gets_one_line(setting, cause, tmp_path, capsys):
    engine = ["engine=vllm", f"engine.model={small_model()}", setting]
    assert main(["compare", "workload=small", *engine, f"out={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
