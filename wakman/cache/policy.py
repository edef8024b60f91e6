"""The interface of an eviction policy."""

from typing import ClassVar, NamedTuple

from wakman.arrays import NONE, Int32s
from wakman.cache.table import BlockTable
from wakman.errors import PolicyError


class Request(NamedTuple):
    """What a live engine knows of a request at this moment."""

    number: int
    """Counts requests in order of first admission. NONE where no request is concerned."""
    now: float
    prompt_tokens: int
    generated_tokens: int


class Policy:
    """Chooses which cached blocks to evict. A switch builds a new instance and calls `start`.

    Every `blocks` is a non-empty array of block ids, and the table is already up to date. Both can
    only be read. Free blocks with no content never reach a policy: the pool uses them first. An
    error in a hook ends the run, and makes a server fall back to stock.
    """

    resumes: ClassVar[bool] = False
    """True to have `start` called on the same instance each time, so that it keeps what it has
    learned. It hears nothing while another policy governs."""

    def __init__(self, table: BlockTable) -> None:
        """A subclass takes its parameters as keywords after `table`."""

    def start(self, table: BlockTable, evictable: Int32s, now: float) -> None:
        """Take over a running pool. `evictable` is in order of release, and may be empty."""
        if len(evictable):
            self.on_release(table, evictable, Request(NONE, now, 0, 0))

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """These blocks became evictable. They come tail first, the order in which to evict them."""

    def on_claim(self, table: BlockTable, blocks: Int32s) -> None:
        """These blocks were evictable, and are not until they are released again."""

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """A new request found these blocks cached. They come head first, after `on_claim`."""

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """These blocks, which are in use, were just given their contents. They come head first."""

    def on_discard(self, table: BlockTable, blocks: Int32s) -> None:
        """The engine is about to drop these blocks' contents, as it does with the states that a
        conversation has left behind. Those that were evictable have been through `on_claim`."""

    def evict(self, table: BlockTable, victims: Int32s, now: float) -> None:
        """Fill `victims` with distinct evictable blocks, and forget them. There are enough."""
        raise PolicyError("a policy must define evict()")


class CompiledPolicy(Policy):
    """A policy whose hooks numba compiles, so that it runs as fast as the built-in ones.

    `__init__` is plain Python, and sets all the state: numbers, NumPy arrays, `Queues`, `Heap`s,
    and objects of those. The hooks may use those, the class's other methods and the file's
    functions, in the Python that numba supports. `blocks` is valid only during the call.

    Numbers and globals are read when the policy is built, and Python does not see a hook change a
    number. As numba has it, `np.random` has a state of its own in the hooks, so seed it in `start`,
    and an integer to a negative power is 0.
    """

    is_reusable: ClassVar[bool] = False
    """True if `start` clears all its state. A switch back to it then waits for no new memory."""


class ListeningPolicy(Policy):
    """A policy with a part that goes on learning while others govern."""

    resumes = True

    listener: Policy
    """It hears of each release, hit and store just before the governing policy does, from when its
    owner first governs until a switch that is not warm."""
