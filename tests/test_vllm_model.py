"""The real vLLM engine with a real model. The first run downloads it, 270 MB."""

from contextlib import closing

import numpy as np
import pytest
from support import PACED, hits, outputs_of, tangled_trace

from wakman.cache.events import ADMIT, FINISH
from wakman.envs import EngineSettings, make_engine
from wakman.policies import Arm
from wakman.scripts.main import main
from wakman.selection import load_selector
from wakman.traffic.tokens import TokenScript

pytestmark = pytest.mark.vllm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
        with closing(make_engine(EngineSettings("vllm", MODEL, 50, options=options))) as engine:
            yield engine

    def test_serial_hits_equal_the_simulators(self, vllm):
        trace = tangled_trace(1, count=20)
        found = hits("s3fifo_drain", trace, POOL_TOKENS, engine=vllm).tolist()
        assert vllm.seam.pool.table.history.evictions[0] > 0 and any(found)
        assert found == hits("s3fifo_drain", trace, POOL_TOKENS).tolist()

    def test_paced_requests_take_the_models_time_and_give_their_scripts(self, vllm, monkeypatch):
        trace = tangled_trace(1, count=2, gap=1000)
        vllm.reset(trace.with_outputs(np.array([3, 3])), POOL_TOKENS, PACED)
        outputs = outputs_of(vllm, monkeypatch)
        records = vllm.advance(np.inf).records
        admissions, ends = (records[records["kind"] == kind] for kind in (ADMIT, FINISH))
        assert admissions["time"][0] == 0 and np.all(ends["time"] > admissions["time"])
        replies = [TokenScript(vllm.served).request(index)[1] for index in range(2)]
        assert [output.outputs[0].token_ids for output in outputs] == replies

    def test_the_answers_are_those_of_transformers_cold_and_from_the_cache(self, vllm):
        vllm.reset(tangled_trace(1, count=1), POOL_TOKENS, PACED)
        vllm.switch(Arm("arc"))
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from vllm import SamplingParams

        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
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


def test_ppo_trains_on_the_model(tmp_path):
    engine = ["engine=vllm", f"engine.model={MODEL}", "engine.time_scale=2"]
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
                f"out={tmp_path}",
            ]
        )
        == 0
    )
    selector = load_selector(tmp_path / "checkpoint.safetensors")
    assert selector.provenance["steps"] == 6
    assert selector.layers[-1].bias.any()  # SB3 starts it at 0.


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("engine.model=./no/such/folder", "could not start"), ("cache.tokens=500000000", "KV cache")],
)
def test_an_engine_that_cannot_start_gets_one_line(setting, cause, tmp_path, capsys):
    engine = ["engine=vllm", f"engine.model={MODEL}", setting]
    assert main(["compare", "workload=small", *engine, f"out={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
