"""Keeps vLLM's own heuristics from taking held requests for a backlog.

A held request stays in vLLM's queue. To vLLM a long queue means that the engine is short of
capacity, and several of its options act on that.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from wakman.vllm.patches import Patches


class BacklogHooks:
    """Hides the requests that `held` returns from those heuristics of a scheduler that are on."""

    def __init__(self, scheduler: Any, held: Callable[[], Collection[Any]]) -> None:
        self._scheduler, self._held, self._patches = scheduler, held, Patches()
        self._is_scheduling = False
        config, wrap = scheduler.scheduler_config, self._patches.wrap
        if config.prefill_schedule_interval > 1 or config.long_prefill_token_threshold:
            self._stock_schedule = wrap(scheduler, "schedule", self._schedule)
            self._stock_counts = wrap(scheduler, "get_request_counts", self._request_counts)
        for part, method in (("pp_microbatch_cap", "apply"), ("prefill_hold", "local_row")):
            if owner := getattr(scheduler, part, None):
                wrap(owner, method, partial(self._without_held, getattr(owner, method)))

    def detach(self) -> None:
        self._patches.undo()

    def _schedule(self, *arguments: Any, **keywords: Any) -> Any:
        self._is_scheduling = True
        try:
            return self._stock_schedule(*arguments, **keywords)
        finally:
            self._is_scheduling = False

    def _request_counts(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        """Outside a step these counts keep the engine awake and feed its metrics, so all count."""
        running, waiting = self._stock_counts(*arguments, **keywords)
        return running, waiting - (len(self._held()) if self._is_scheduling else 0)

    def _without_held(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """These methods only read the queue, so a list can stand in for it."""
        queue, held = self._scheduler.waiting, self._held()
        self._scheduler.waiting = [request for request in queue if request not in held]
        try:
            return stock(*arguments, **keywords)
        finally:
            self._scheduler.waiting = queue


def discount_held(
    client: Any, held: Callable[[str], int], note_surplus: Callable[[], None]
) -> None:
    """Let a request past an `AsyncLLM`'s limits on its queue, if held requests fill that.

    Only its engine can tell a warm turn from a cold newcomer, which it then refuses. At twice a
    limit, vLLM refuses any request.

    Args:
        client: The `AsyncLLM`.
        held: Returns the sum over the engines of a key of their status's `admission`.
        note_surplus: Called for a request that stock vLLM's limits would have refused.
    """
    config, wrap = client.scheduler_config, Patches().wrap

    def check_admission(n: int = 1, *more: Any, **named: Any) -> None:
        stock_check(n - min(held("holding"), config.max_num_queued_reqs), *more, **named)
        shared = client.admission_stats  # Several API servers count together.
        count = shared.get_num_requests() if shared else client.get_num_unfinished_requests()
        if count + n > config.max_num_queued_reqs:
            note_surplus()

    def queued_tokens(*more: Any, **named: Any) -> int:
        # Each API server counts the tokens of its own requests alone.
        share = held("holding_tokens") // client.engine_core.client_count
        tokens, limit = stock_tokens(*more, **named), config.max_num_queued_tokens
        if tokens >= limit:
            note_surplus()
        return tokens - min(share, limit)

    if config.max_num_queued_reqs:
        stock_check = wrap(client, "check_admission", check_admission)
    if config.max_num_queued_tokens:
        stock_tokens = wrap(client, "get_num_queued_tokens", queued_tokens)
