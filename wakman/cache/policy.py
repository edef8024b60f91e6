"""The interface of an eviction policy: the hooks through which a pool reports to it.

A block is *evictable* when it is cached and no request holds it. A policy learns of such blocks in
`on_release`, loses them in `on_claim`, and names its victims among them in `evict`.
`wakman/policies/lru.py` is the shortest example.
"""

from typing import ClassVar, NamedTuple

from wakman.arrays import NONE, Int32s
from wakman.cache.table import BlockTable
from wakman.errors import PolicyError


class Request(NamedTuple):
    """The request behind a call to a policy's hook, as a live engine knows it at that moment."""

    number: int
    """The request's place in order of first admission, or -1 if no request caused the call."""
    now: float
    """The engine's time, in seconds."""
    prompt_tokens: int
    generated_tokens: int
    """The tokens of the reply so far."""


class Policy:
    """An eviction policy, which chooses the cached blocks that make room for new ones.

    A subclass defines `evict`, and the other hooks that it needs. Every switch to the policy builds
    a new instance and calls `start`. Free blocks with no content never reach a policy, because the
    pool uses them first. An error in a hook ends a run, and makes a server fall back to stock vLLM.

    The hooks share these arguments, which they can only read:
        table: The pool's `BlockTable`, which already shows the change that the hook reports.
        blocks: A non-empty array of block ids.
        request: The `Request` that caused the call.
        now: The engine's time, in seconds.
    """

    resumes: ClassVar[bool] = False
    """True to reuse one instance at every switch, so that the policy keeps what it has learned.

    The instance gets no calls while another policy governs.
    """

    def __init__(self, table: BlockTable) -> None:
        """Set up the policy's state. A subclass takes its parameters as keywords after `table`."""

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        """Take over a running pool. By default its evictable blocks go to `on_release`.

        `evictable` has those blocks in order of release, and may be empty.
        """
        if len(evictable):
            self.on_release(table, evictable, Request(NONE, now, 0, 0))

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """Note that `blocks` became evictable. The tail comes first, as it should in eviction."""

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        """Note that `blocks` are no longer evictable, until they are released again."""

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """Note that a new request found `blocks` cached. The head comes first.

        Blocks that were evictable have been through `on_claim`.
        """

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """Note that `blocks`, which are in use, were just cached. The head comes first."""

    def on_discard(self, table: BlockTable, blocks: Int32s) -> None:
        """Note that the engine is about to drop the contents of `blocks` by its own decision.

        vLLM does so with the states that a conversation has left behind. Blocks that were evictable
        have been through `on_claim`.
        """

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        """Choose the blocks to evict, and forget them: no `on_claim` follows.

        Args:
            table: The pool's block table.
            victims: The array to fill with distinct evictable blocks. The pool always has enough.
            now: The engine's time, in seconds.
        """
        raise PolicyError("a policy must define evict()")


class CompiledPolicy(Policy):
    """A policy whose hooks numba compiles, so that it runs as fast as the built-in ones.

    `__init__` is plain Python, and sets all the state: numbers, NumPy arrays, `Queues`, `Heap`s,
    and objects of those. The hooks may use that state, the class's other methods and the file's
    functions, in the Python that numba supports. `blocks` is valid only during the call.

    Numbers and globals are read when the policy is built, and Python does not see a hook change a
    number. In the hooks `np.random` has a state of its own, so seed it in `start`, and an integer
    to a negative power is 0.

    Raises:
        PolicyError: At the first switch to the policy, if numba cannot compile a hook.
    """

    is_reusable: ClassVar[bool] = False
    """True if `start` clears all the state. A switch back then reuses the instance's memory."""


class ListeningPolicy(Policy):
    """A policy with a part that goes on learning while others govern."""

    resumes = True

    listener: Policy
    """The part that gets each release, hit and store just before the governing policy does.

    The calls start when its owner first governs, and last until a cold switch.
    """
