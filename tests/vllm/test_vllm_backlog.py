"""vLLM's own heuristics, which must not take held requests for a backlog."""

from concurrent.futures import Future

import pytest
from plugged import HOLD, Clock, command, holding_one, plugged, prompt, run_for, start

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def vllm():
    with start(prefill_schedule_interval=4, max_num_batched_tokens=400) as vllm:
        yield vllm


def test_only_a_request_that_waits_for_room_turns_the_prefill_interval_off(vllm):
    with plugged(vllm, selector=HOLD) as plugin:
        holding_one(vllm)
        assert not vllm.scheduler.prefill_capacity_bound
        assert vllm.scheduler.get_request_counts() == (1, 1)
        command(plugin, policy="lru")
        vllm.submit(prompt(3, 44), [1])
        run_for(vllm)
        assert vllm.scheduler.prefill_capacity_bound


def test_requests_that_were_held_and_may_now_start_are_a_backlog(vllm):
    with plugged(vllm, clock := Clock(), selector=HOLD, max_hold=9.0):
        holding_one(vllm)
        for number in range(3, 6):
            vllm.submit(prompt(number, 24), [1])
        assert run_for(vllm) == [] and not vllm.scheduler.prefill_capacity_bound
        clock.now = 10
        while len(vllm.scheduler.waiting) == 4:  # Prefills start at every fourth step.
            run_for(vllm, 1)
        assert vllm.scheduler.waiting and vllm.scheduler.prefill_capacity_bound


def test_a_held_prompt_does_not_lift_the_cap_on_a_microbatch(vllm, monkeypatch):
    from vllm.v1.core.sched.pp_utils import PPMicrobatchCap

    monkeypatch.setattr(
        vllm.scheduler, "pp_microbatch_cap", cap := PPMicrobatchCap(vllm.scheduler, 2, 16)
    )
    with plugged(vllm, selector=HOLD) as plugin:
        vllm.submit(prompt(1, 0), [1] * 200)
        run_for(vllm, 1)
        vllm.submit(prompt(2, 30), [1])
        assert run_for(vllm) == []
        vllm.submit(prompt(3, 4), [1])  # The gate has yet to see this one's 65 tokens.
        assert cap.apply(400) == 33 + 1
        command(plugin, mode="observe")
        assert cap.apply(400) == (481 + 65) // 2 + 1


def test_a_held_prompt_is_no_work_to_the_hold_of_data_parallel_prefills(vllm, monkeypatch):
    if not hasattr(vllm.scheduler, "prefill_hold"):  # The release before has no such hold.
        with pytest.raises(ImportError):
            import vllm.v1.core.sched.dp_prefill_hold
        return
    from vllm.v1.core.sched.dp_prefill_hold import PrefillHold

    monkeypatch.setattr(vllm.scheduler, "prefill_hold", hold := PrefillHold(vllm.scheduler))
    with plugged(vllm, selector=HOLD) as plugin:
        holding_one(vllm)
        assert (hold.local_row().work, hold.local_row().x) == (0, 0)
        command(plugin, policy="lru")
        assert (hold.local_row().work, hold.local_row().x) == (1, 65)


def test_a_held_request_hears_of_its_bad_grammar_at_once(vllm, monkeypatch):
    from vllm.sampling_params import StructuredOutputsParams
    from vllm.v1.request import RequestStatus
    from vllm.v1.structured_output.request import StructuredOutputRequest

    def add_with_bad_grammar(request):
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        request.structured_output_request = StructuredOutputRequest(
            StructuredOutputsParams(regex="(")
        )
        request.structured_output_request.grammar = compiled
        return add(request)

    compiled = Future()
    with plugged(vllm, selector=HOLD) as plugin, monkeypatch.context() as patch:
        holding_one(vllm)
        add = vllm.scheduler.add_request
        patch.setattr(vllm.scheduler, "add_request", add_with_bad_grammar)
        name = vllm.submit(prompt(3), [1])
        assert run_for(vllm) == []
        compiled.set_exception(ValueError("unbalanced"))
        assert run_for(vllm, 1) == [name]
        assert command(plugin)["admission"]["holding"] == 1
