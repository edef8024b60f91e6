"""Generates the conversations of coding agents, with their compactions and subagents."""

import numpy as np

from wakman.arrays import NONE, Int64s, Records
from wakman.jit import gil_kernel
from wakman.traffic.generating.chains import DrawnRequests, first_hashes, trace_of
from wakman.traffic.generating.coding_settings import CodingAgent
from wakman.traffic.generating.workload import Workload
from wakman.traffic.timing import Timing
from wakman.traffic.trace import Trace
from wakman.traffic.turns import Turns

_PLAN = np.dtype(
    [
        *((name, np.int64) for name in ("input", "output", "summary")),
        ("pause", np.float64),
        *((name, np.bool_) for name in ("rewrites", "forks")),
    ]
)
"""What is drawn for each turn of a conversation, before it begins."""
_TURN = np.dtype(
    [
        *((name, np.float64) for name in ("arrival", "end", "pause")),
        *(
            (name, np.int64)
            for name in ("prompt_tokens", "output_tokens", "previous", "awaited_by")
        ),
        ("context", np.int64),  # Turns with the same number here share one history.
        ("is_subagent", np.bool_),
    ]
)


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


class _Script:
    """Collects the turns of conversations, each after all the turns that it waits for."""

    def __init__(self, workload: Workload, timing: Timing, rng: np.random.Generator) -> None:
        self._workload, self._coding, self._rng = workload, workload.coding, rng
        self._pace = float(timing.prefill_seconds), float(timing.seconds_per_token)
        self._timing, self._turns, self._count = timing, np.empty(0, _TURN), 0

    def converse(self, start: float, parent: int = NONE, after: int = NONE) -> int:
        """Add a conversation, and return its last turn.

        A main agent waits for the turn `after`, and a subagent starts from the reply of `parent`.
        """
        coding, is_subagent = self._coding, parent != NONE
        plan = self._draw_plan(is_subagent)
        system = self._system_tokens(coding.subagent if is_subagent else coding.main)
        room = max(round(coding.max_context * self._workload.length_scale) - system, 2)
        turn, previous, ready, is_full = 0, max(parent, after), float(start), False
        while turn < len(plan):
            awaited = self._fork(previous) if turn and plan["forks"][turn] else []
            for last in awaited:
                self._turns["awaited_by"][last], ready = self._count, max(ready, self.end_of(last))
                plan["input"][turn] += self._turns["output_tokens"][last]
            if self._count + len(plan) > len(self._turns):
                self._turns = np.resize(self._turns, 2 * (self._count + len(plan)))
            sizes, goes_on = (system, room, is_subagent), is_full or bool(awaited)
            place = self._count, turn, previous, ready
            added, is_full = _add_turns(self._turns, plan, *place, *sizes, goes_on, *self._pace)
            turn, self._count = turn + added, self._count + added
            previous = self._count - 1 if added else previous
            ready = self.end_of(previous)
            if is_full and self._rng.random() < coding.quit_share:
                break
        return previous

    def trace(self) -> Trace:
        count, turns = self._count, self._turns[: self._count]
        agents = turns["is_subagent"].astype(np.int64)
        systems: Int64s = np.array(
            [self._system_tokens(agent) for agent in (self._coding.main, self._coding.subagent)]
        )
        requests = DrawnRequests(
            arrival=turns["arrival"],
            prompt_tokens=turns["prompt_tokens"],
            output_tokens=turns["output_tokens"],
            shared_tokens=systems[agents],
            service_hash=first_hashes(self._rng, 2)[agents],
            conversation_hash=first_hashes(self._rng, count)[turns["context"]],
            reply_hash=first_hashes(self._rng, count),
        )
        order = np.argsort(requests.arrival, kind="stable")
        links = Turns(turns["previous"], turns["pause"], turns["awaited_by"]).reordered(order)
        return trace_of(requests.take(order), links, self._workload, self._timing)

    def end_of(self, number: int) -> float:
        return self._turns["end"].item(number)

    def _draw_plan(self, is_subagent: bool) -> Records:
        coding, rng, scale = self._coding, self._rng, self._workload.length_scale
        agent = coding.subagent if is_subagent else coding.main
        plan = np.zeros(count := int(agent.turns.counts(rng, 1)[0]), _PLAN)
        plan["input"] = agent.new_input.tokens(rng, count, scale)
        plan["output"] = agent.output.tokens(rng, count, scale)
        plan["summary"] = coding.summary.tokens(rng, count, scale)
        plan["input"][:1] = agent.first_input.tokens(rng, 1, scale)
        plan["pause"] = pauses = agent.tool_pause.draw(rng, count)
        if is_subagent:
            plan["output"][-1:] = coding.report.tokens(rng, 1, scale)
            return plan
        shares = [[coding.human_share], [coding.rewrite_share], [coding.fork_share]]
        humans, plan["rewrites"], forks = rng.random((3, count)) < shares
        plan["pause"] = np.where(humans & ~forks, coding.human_pause.draw(rng, count), pauses)
        plan["pause"][0], plan["forks"] = 0, forks
        opening = min(coding.opening_turns, count - 1)
        plan["input"][1 : 1 + opening] = coding.opening_input.tokens(rng, opening, scale)
        return plan

    def _fork(self, parent: int) -> list[int]:
        size = self._coding.fork_size.counts(self._rng, 1)[0]
        return [self.converse(self.end_of(parent), parent) for _ in range(size)]

    def _system_tokens(self, agent: CodingAgent) -> int:
        return round(agent.system_prompt * self._workload.length_scale)


@gil_kernel
def _add_turns(
    turns: Records,
    plan: Records,
    count: int,
    first: int,
    previous: int,
    ready: float,
    system: int,
    room: int,
    is_subagent: bool,
    goes_on: bool,
    prefill_seconds: float,
    seconds_per_token: float,
) -> tuple[int, bool]:
    """Add a plan's turns from `first` on, up to one that forks or may end the conversation.

    Return how many were added, and whether the context is full. If the conversation `goes_on`, its
    first turn here restarts a full context.
    """
    history, context = 0, count
    if first:
        history = turns[previous]["prompt_tokens"] + turns[previous]["output_tokens"] - system
        context = turns[previous]["context"]
    for added in range(len(plan) - first):
        planned, turn = plan[first + added], turns[count + added]
        if added and planned["forks"]:
            return added, False
        output = min(planned["output"], room // 2)
        if first + added and history + planned["input"] + output > room:
            if not (is_subagent or (goes_on and not added)):
                return added, True
            history, context = min(planned["summary"], history), count + added
        elif planned["rewrites"]:
            context = count + added
        history = min(history + planned["input"], room - output)
        turn["arrival"], turn["pause"] = ready + planned["pause"], planned["pause"]
        turn["prompt_tokens"], turn["output_tokens"] = system + history, output
        turn["is_subagent"], turn["context"] = is_subagent, context
        turn["previous"], turn["awaited_by"] = previous, NONE
        turn["end"] = ready = turn["arrival"] + prefill_seconds + seconds_per_token * output
        previous, history = count + added, history + output
    return len(plan) - first, False
