"""Generates the conversations of coding agents, with their compactions and subagents."""

from typing import NamedTuple

import numpy as np

from wakman.arrays import NONE, Int64s
from wakman.traffic.generating.chains import DrawnRequests, first_hashes, trace_of
from wakman.traffic.generating.coding_settings import CodingAgent
from wakman.traffic.generating.workload import Workload
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns


def generate_coding(workload: Workload, timing: Timing, rng: np.random.Generator) -> Trace:
    count = rng.poisson(workload.rate / workload.coding.main.turns.typical() * workload.seconds)
    script = _Script(workload, timing, rng)
    for start in np.sort(rng.uniform(0, workload.seconds, count)).tolist():
        script.converse(start)
    return script.trace()


def generate_agents(
    workload: Workload, starts: list[float], timing: Timing, rng: np.random.Generator
) -> Trace:
    """Return the trace of an agent for each start, which holds one conversation after another.

    Each agent has turns until `workload.seconds`, on any engine that is no faster than `timing`.
    """
    script = _Script(workload, timing, rng)
    for start in starts:
        last = NONE
        while start < workload.seconds:
            last = script.converse(start, after=last)
            start = script.end_of(last)
    return script.trace()


class _Turn(NamedTuple):
    arrival: float
    prompt_tokens: int
    output_tokens: int
    is_subagent: bool
    context: int
    """Turns with the same number here share one history."""
    previous: int
    pause: float


class _Script:
    """Collects the turns of conversations, each after all the turns that it waits for."""

    def __init__(self, workload: Workload, timing: Timing, rng: np.random.Generator) -> None:
        self._workload, self._coding = workload, workload.coding
        self._timing, self._rng = timing, rng
        self._turns: list[_Turn] = []
        self._awaited_by: dict[int, int] = {}

    def converse(self, start: float, parent: int = NONE, after: int = NONE) -> int:
        """Add a conversation, and return its last turn.

        A main agent waits for the turn `after`, and a subagent starts from the reply of `parent`.
        """
        coding, rng, is_subagent = self._coding, self._rng, parent != NONE
        agent = coding.subagent if is_subagent else coding.main
        count, scale = int(agent.turns.counts(rng, 1)[0]), self._workload.length_scale
        inputs, outputs, summaries = (
            lengths.tokens(rng, count, scale).tolist()
            for lengths in (agent.new_input, agent.output, coding.summary)
        )
        inputs[0] = int(agent.first_input.tokens(rng, 1, scale)[0])
        pauses = agent.tool_pause.draw(rng, count)
        if is_subagent:
            outputs[-1] = int(coding.report.tokens(rng, 1, scale)[0])
            rewrites = forks = np.zeros(count, bool)
        else:
            shares = [[coding.human_share], [coding.rewrite_share], [coding.fork_share]]
            humans, rewrites, forks = rng.random((3, count)) < shares
            pauses = np.where(humans & ~forks, coding.human_pause.draw(rng, count), pauses)
            pauses[0] = 0
            opening = min(coding.opening_turns, count - 1)
            inputs[1 : 1 + opening] = coding.opening_input.tokens(rng, opening, scale).tolist()

        system = self._system_tokens(agent)
        room = max(round(coding.max_context * scale) - system, 2)
        previous, ready, history, context = max(parent, after), start, 0, len(self._turns)
        for turn, pause in enumerate(pauses.tolist()):
            awaited = self._fork(previous) if turn and forks[turn] else []
            ready = max([ready, *map(self.end_of, awaited)])
            new = inputs[turn] + sum(self._turns[last].output_tokens for last in awaited)
            number, output = len(self._turns), min(outputs[turn], room // 2)
            if turn and history + new + output > room:
                if not (is_subagent or awaited) and rng.random() < coding.quit_share:
                    break
                history, context = min(summaries[turn], history), number
            elif rewrites[turn]:
                context = number
            history = min(history + new, room - output)
            self._awaited_by |= dict.fromkeys(awaited, number)
            self._turns.append(
                _Turn(
                    ready + pause, system + history, output, is_subagent, context, previous, pause
                )
            )
            previous, ready, history = number, self.end_of(number), history + output
        return previous

    def trace(self) -> Trace:
        def column(name: str, kind: type = np.int64) -> np.ndarray:
            return np.array([getattr(turn, name) for turn in self._turns], kind)

        count, agents = len(self._turns), column("is_subagent")
        systems: Int64s = np.array(
            [self._system_tokens(agent) for agent in (self._coding.main, self._coding.subagent)]
        )
        requests = DrawnRequests(
            arrival=column("arrival", float),
            prompt_tokens=column("prompt_tokens"),
            output_tokens=column("output_tokens"),
            shared_tokens=systems[agents],
            service_hash=first_hashes(self._rng, 2)[agents],
            conversation_hash=first_hashes(self._rng, count)[column("context")],
            reply_hash=first_hashes(self._rng, count),
        )
        awaited_by = np.array([self._awaited_by.get(turn, NONE) for turn in range(count)], np.int64)
        order = np.argsort(requests.arrival, kind="stable")
        turns = Turns(column("previous"), column("pause", float), awaited_by).reordered(order)
        return trace_of(requests.take(order), turns, self._workload, self._timing)

    def end_of(self, number: int) -> float:
        turn, timing = self._turns[number], self._timing
        return turn.arrival + timing.prefill_seconds + timing.seconds_per_token * turn.output_tokens

    def _fork(self, parent: int) -> list[int]:
        size = self._coding.fork_size.counts(self._rng, 1)[0]
        return [self.converse(self.end_of(parent), parent) for _ in range(size)]

    def _system_tokens(self, agent: CodingAgent) -> int:
        return round(agent.system_prompt * self._workload.length_scale)
