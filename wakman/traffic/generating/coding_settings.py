"""The description of coding agents. The defaults are fitted to Claude Code conversations."""

from dataclasses import dataclass, field

from wakman.errors import WakmanError, require_positive
from wakman.traffic.generating.distribution import Distribution


@dataclass
class CodingAgent:
    """The traffic of a main agent or a subagent. Lengths are in tokens, and pauses in seconds."""

    system_prompt: int
    """The length of the system prompt that all such agents share, in every conversation."""
    turns: Distribution
    first_input: Distribution
    new_input: Distribution
    output: Distribution
    tool_pause: Distribution

    def __post_init__(self) -> None:
        require_positive("a coding agent's system_prompt", self.system_prompt, or_zero=True)
        require_positive("the median of a coding agent's turns", self.turns.typical())


def _main_agent() -> CodingAgent:
    return CodingAgent(
        system_prompt=15_000,
        turns=Distribution([14, 60], sigma=[0.8, 0.5], weights=[15, 85], high=200),
        # A conversation that is resumed begins with its history.
        first_input=Distribution([4000, 60_000], sigma=[0.6, 0.45], weights=[55, 45], high=105_000),
        new_input=Distribution(260, sigma=1.45, high=40_000),
        output=Distribution([190, 640], sigma=[0.5, 0.9], weights=[65, 35], high=8192),
        tool_pause=Distribution(7, sigma=0.5, high=60),
    )


def _subagent() -> CodingAgent:
    return CodingAgent(
        system_prompt=9000,
        turns=Distribution(10, sigma=0.55, high=40),
        first_input=Distribution(3200, sigma=0.2),
        new_input=Distribution(1900, sigma=1.5, high=50_000),
        output=Distribution(205, sigma=0.4),
        tool_pause=Distribution(4, sigma=0.9, high=60),
    )


@dataclass
class Coding:
    enabled: bool = False
    """Whether coding agents take the place of the three kinds of traffic."""
    max_context: int = 128_000
    """A context that would outgrow this restarts from the system prompt and a summary."""
    summary: Distribution = field(default_factory=lambda: Distribution(12_000, sigma=0.6))
    quit_share: float = 0.6
    """The chance that a main agent's conversation ends at a full context, and does not restart."""
    opening_turns: int = 5
    """The turns after its first in which a main agent reads files, and so adds `opening_input`."""
    opening_input: Distribution = field(
        default_factory=lambda: Distribution(900, sigma=2.2, high=50_000)
    )
    rewrite_share: float = 0.014
    """The share of a main agent's turns that edit its history, which then misses the cache."""
    human_share: float = 0.38
    """The share of a main agent's pauses that wait for a person, and not for a tool."""
    human_pause: Distribution = field(default_factory=lambda: Distribution(68, sigma=1, high=60))
    fork_share: float = 0.004
    """The share of a main agent's replies that start subagents, which its next turn waits for."""
    fork_size: Distribution = field(default_factory=lambda: Distribution(1.8, sigma=0.5, high=8))
    report: Distribution = field(default_factory=lambda: Distribution(3100, sigma=0.3))
    """The length of a subagent's last reply, which the main agent then reads."""
    main: CodingAgent = field(default_factory=_main_agent)
    subagent: CodingAgent = field(default_factory=_subagent)

    def __post_init__(self) -> None:
        require_positive("workload.coding.opening_turns", self.opening_turns, or_zero=True)
        for name in ("quit_share", "rewrite_share", "human_share", "fork_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise WakmanError(f"workload.coding.{name} must be between 0 and 1")
        if not self.max_context >= max(self.main.system_prompt, self.subagent.system_prompt) + 2:
            raise WakmanError(
                "workload.coding.max_context must leave room for a turn after each system_prompt"
            )
