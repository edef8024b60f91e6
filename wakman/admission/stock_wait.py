"""Estimates the time to first token that a new request would have in stock vLLM's queue.

    wait = the engine's time for the requests that are ahead of it, with what is cached of them now
         + the time to compute again the conversations that we keep, and stock would have evicted
         + its own prefill

Stock evicts none of those while all the active conversations fit, and soon all of them when they
do not. But the ones that would be running on its GPU would not be in its queue.
"""

from wakman.admission.policy import Server
from wakman.admission.steps import StepTimes
from wakman.arrays import Records
from wakman.jit import subroutine

_FITS, _COLLAPSED = 0.95, 1.2
"""The demand, over the capacity, up to which stock misses nothing, and from which it misses all."""
_RUNNING = 0.77  # The share of its pool that a collapsed engine can fill with running requests.
_LONG = 1.5  # Most replies are shorter than this many times the mean.
_KEPT = 0.5 ** (1 / 256)  # A request's weight halves in this many later ones.


class StockWait:
    """For a GPU's pool of `pool_blocks`, each of which stands for `block_tokens` of a prompt."""

    def __init__(self, pool_blocks: int, block_tokens: float) -> None:
        self.pool_blocks, self.block_tokens = pool_blocks, block_tokens
        self.blocks = self.reused_tokens = self.reused_pairs = self.replies = self.outputs = 0.0
        """Fading sums over the requests that have ended."""
        self.decode = self.stalls = 0.0
        """For the request of the last estimate: the engine's seconds for its reply, and those for
        which stock would stall a long reply, to recompute the other running requests."""

    def note(self, blocks: int, shared: int, reused: int, outputs: int) -> None:
        """A request has ended. Its conversation had sent the tokens from `shared` to `reused`."""
        self.blocks = _KEPT * self.blocks + blocks
        self.reused_tokens = _KEPT * self.reused_tokens + (reused - shared)
        self.reused_pairs = _KEPT * self.reused_pairs + (reused - shared) * (reused + shared) / 2
        self.replies, self.outputs = _KEPT * self.replies + 1, _KEPT * self.outputs + outputs

    def usual_outputs(self) -> int:
        return int(self.outputs / max(self.replies, 1.0))

    def reuse(self) -> float:
        return min(self.reused_tokens / max(self.blocks * self.block_tokens, 1.0), 1.0)

    @subroutine
    def seconds(self, times: StepTimes, waiting: Records, server: Server, coming: float) -> float:
        """Return the wait of the last of these, which has just come.

        Args:
            times: What the engine's steps cost.
            waiting: The requests in the order of stock's queue.
            server: The state of the engine.
            coming: The blocks of the conversations that are expected back.
        """
        outputs, active = self.outputs / max(self.replies, 1.0), server.busy_blocks + coming
        ahead = served = own = decode = queued = cached = 0.0
        is_served = False
        for request in waiting:
            tokens, blocks = request["prompt_tokens"], request["blocks"]
            ahead, served = ahead + own + decode, served + (own + decode) * is_served
            own = times.prefill_seconds(request["cached_tokens"], tokens)
            decode = outputs * times.part_of_step(tokens, blocks / self.pool_blocks)
            is_served = request["arrived"] + request["stock_wait"] < server.now
            queued, cached = queued + blocks, cached + blocks * request["cached_tokens"] / tokens
        demand = (active + queued) / server.capacity
        missed = min(max((demand - _FITS) / (_COLLAPSED - _FITS), 0.0), 1.0)
        # Stock would have served some by now. Their next turns would be in its queue, or else the
        # requests that passed them here. But it would have had fewer of those from waiting clients.
        ahead -= served * (1 - missed * server.reuse) / 2
        # A reply stays for a step a token, and each of a collapsed engine's steps is full.
        running = (outputs + 1) * times.step_tokens / self.block_tokens
        running = min(running, _RUNNING * self.pool_blocks)
        kept = min(active + cached, server.capacity) - running
        again = times.per_token() * self.reused_tokens + times.per_pair() * self.reused_pairs
        self.decode, self.stalls = decode, _LONG * missed * running * again / max(self.blocks, 1.0)
        return max(ahead + missed * kept * again / max(self.blocks, 1.0), 0.0) + own
