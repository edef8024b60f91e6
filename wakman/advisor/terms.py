"""What `analyze` and `plan` both speak of: the ways to run a server, and the unknowns."""

from typing import NamedTuple

STOCK, EVICTION, ADMISSION = WAYS = ("stock", "eviction", "admission")
"""A server runs stock vLLM, `auto` over the default arms, or `auto` over `arms=serving`."""


REPLIES, CLOCK, LOADS, ATTENTION = "replies", "clock", "loads", "attention"
"""Under these doubts, replies return rewritten, a coarse clock hides requests that came apart,
loads from a CPU tier are slow, and so is attention over long contexts."""


SLOW_LOADS = 10
"""Under the doubt `LOADS`, a load takes this many times as long."""


SLOW_ATTENTION = 2.5
"""A roofline's `per_pair` is up to about this many times that of costs fitted on short requests."""

NAMES = {STOCK: "stock vLLM", EVICTION: "wakman", ADMISSION: "wakman with admission"}


CALIBRATE = "Record the server and plan on that recording, or run `wakman calibrate`"


class Unknown(NamedTuple):
    subject: str
    case: str
    remedy: str


UNKNOWNS = {
    REPLIES: Unknown(
        "how replies return in later prompts",
        "replies rewritten",
        "Give replies=intact or replies=rewritten",
    ),
    CLOCK: Unknown(
        "bursts that the trace's coarse clock may have made",
        "requests spread within each tick",
        "Give a trace with a finer clock, or today's load as load.users",
    ),
    ATTENTION: Unknown(
        "the time of attention, which was measured only on far shorter requests",
        f"attention {SLOW_ATTENTION} times as slow",
        CALIBRATE,
    ),
    LOADS: Unknown(
        "the speed of a load from the CPU",
        f"loads from the CPU {SLOW_LOADS} times as slow",
        "Put a token's seconds as per_loaded in a costs.json",
    ),
}
