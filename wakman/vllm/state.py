"""The states of the plugin, which the route and the metrics give as its `mode`."""

from enum import StrEnum

from wakman.control.settings import MANAGE, OBSERVE, OFF


class State(StrEnum):
    """What wakman does in one engine.

    An operator can move the plugin among the first three states. The other two last until the
    engine's next start.
    """

    MANAGING = "managing"
    """Our policies choose the victims, and with a gate the order of admission."""
    OBSERVING = "observing"
    """vLLM evicts and admits as stock, while the shadows follow its requests."""
    OFF = "off"
    """The request hooks stay, but count and record nothing."""
    STOCK = "stock"
    """Nothing is attached, because wakman cannot follow this set-up."""
    FALLBACK = "fallback"
    """A fault has detached everything."""


STATES = {MANAGE: State.MANAGING, OBSERVE: State.OBSERVING, OFF: State.OFF}
"""The state for each mode that an operator can ask for."""
