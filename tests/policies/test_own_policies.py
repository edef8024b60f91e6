"""A user's policy, compiled or in plain Python: what it can do, and how its mistakes end."""

import subprocess
import sys
import textwrap
from enum import IntEnum
from itertools import count

import pytest
from support import EXAMPLES, PACED, hits, spec_of, tangled_trace

from wakman import WakmanError, api
from wakman.cache.integrity import check_integrity
from wakman.engines.sim_engine import SimEngine
from wakman.envs import PolicySwitchEnv
from wakman.extensions import load_extensions
from wakman.policies import Arm, CompiledPolicy, Heap

TRACE, POOL = tangled_trace(0), 768
SOURCE = """\
import numpy as np
from wakman.policies import CompiledPolicy, Policy, Queues, register_policy

LIMIT = 5

def doubled(number):
    return 2 * number

@register_policy("{name}")
class Mine({base}):
    STEP = 1

    def __init__(self, table):
        self.queues, self.small = Queues(table.capacity), np.zeros(2)
        self.calls, self.notes = 0, {{}}

    def on_claim(self, table, blocks):
        self.queues.remove_all(blocks)

    def evict(self, table, victims, now):
        self.queues.pop_into(0, victims)

    def counted(self, by=1):
        self.calls += by * self.STEP
        return self.calls

    def on_release(self, table, blocks, request):
        self.queues.push_all(0, blocks)
        {line}
"""
LINE = len(SOURCE.splitlines())
numbers = count()


def policy_with(line, base, folder):
    """Register an LRU whose `on_release` ends with this line, and return its name."""
    name = f"own{next(numbers)}"
    (folder / "mine.py").write_text(SOURCE.format(name=name, base=base, line=line))
    load_extensions([folder / "mine.py"])
    return name


def test_compiled_hooks_can_use_helpers_defaults_new_arrays_and_negative_indices(tmp_path):
    line = (
        "assert doubled(self.counted()) == 2 * self.calls and self.counted(by=0) "
        "and np.sort(blocks)[-1] == blocks.max() and len(blocks[:-1]) == len(blocks) - 1"
    )
    found = hits(policy_with(line, "CompiledPolicy", tmp_path), TRACE, POOL, PACED)
    assert found.tolist() == hits("lru", TRACE, POOL, PACED).tolist()


@pytest.mark.parametrize("base", ["Policy", "CompiledPolicy"])
@pytest.mark.parametrize(
    ("line", "kind", "words"),
    [
        ("if self.counted() > LIMIT: raise KeyError('mine')", KeyError, "mine"),
        ("self.small[table.capacity] = 1", IndexError, "out of bounds"),
        ("self.small[np.sort(blocks)].sum()", IndexError, "out of bounds"),
        ("self.calls = 1 // self.calls", ZeroDivisionError, "by zero"),
        ("self.queues.push(0, blocks[0])", WakmanError, "already in a queue"),
    ],
    ids=["raise", "index", "indices", "division", "queue"],
)
def test_an_error_in_a_hook_reaches_the_caller(base, line, kind, words, tmp_path):
    env = PolicySwitchEnv(TRACE, ["lru", policy_with(line, base, tmp_path)], POOL)
    env.reset(seed=0)
    with pytest.raises(kind, match=words) as caught:
        env.step(1)
    assert caught.value.__notes__ == ["raised in Mine.on_release"]
    for action in (0, 1):
        with pytest.raises(WakmanError, match="reset first"):
            env.step(action)
    assert env.reset(seed=0)[1]["seconds"] == 0


@pytest.mark.parametrize(
    "line",
    [
        "table.content[:] = 10**9",
        "table.history.uses[0] = -1",
        "table.refs.setflags(write=True)",
        "blocks[:] = 10**9",
        "blocks.sort()",
        "np.add.at(table.history.uses, table.content[blocks], 5)",
        "np.add.at(blocks, 0, 1)",
        "np.negative(table.refs, out=table.refs)",
    ],
)
def test_a_python_policy_cannot_write_to_the_table_or_the_blocks(line, tmp_path):
    engine = SimEngine()
    engine.reset(TRACE, spec_of(POOL, PACED))
    engine.switch(Arm(policy_with(line, "Policy", tmp_path)))
    with pytest.raises(ValueError, match=r"read-only|WRITEABLE"):
        engine.finish()
    check_integrity(engine.pool.table)
    with pytest.raises(WakmanError, match="reset first"):
        engine.finish()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("table.content[0] = 7", "may only read"),
        ("blocks[0] = 7", "may only read"),
        ("self.notes[1] = 2", "Mine.notes is a dict"),
        ("self.unset = 1", "Mine.unset .* __init__ does not set it"),
        ("self.calls = request.now", "calls is given a float"),
        ("self.small = np.ones(2)", "Mine.small cannot be replaced"),
        ("self.calls = 0.5 if len(blocks) else None", "calls is given a float"),
        ("self.resumes += 1", "resumes is given an integer"),
        ("super().on_claim(table, blocks)", "cannot use super"),
        ("open('notes')", "'open'"),
        ("np.savetxt('notes', blocks)", "savetxt"),
        ("import os", "IMPORT_NAME"),
    ],
)
def test_code_that_cannot_compile_gets_one_line_with_its_place(line, words, tmp_path):
    with pytest.raises(WakmanError, match=words) as caught:
        api.replay(TRACE, policy_with(line, "CompiledPolicy", tmp_path), POOL)
    (message,) = str(caught.value).splitlines()
    assert f"mine.py, line {LINE}" in message and len(message) < 500


def test_an_edit_to_a_policy_or_to_what_it_imports_is_never_taken_for_the_cached_code(tmp_path):
    source = SOURCE.format(name="own", base="CompiledPolicy", line="assert doubled(other.SIZE) < 9")
    code = """\
        from numba.core import event
        from wakman.api import replay
        from wakman.traffic import Trace
        import mine
        trace = Trace([0], [5], [1], [1], 4)
        replay(trace)
        with event.install_recorder("numba:compile") as compiled:
            try:
                replay(trace, "own")
            except AssertionError:
                print("raised", end=" ")
        print(len(compiled.buffer) > 0)
    """

    def run(size, factor):
        (tmp_path / "other.py").write_text(f"SIZE = {size}")
        (tmp_path / "mine.py").write_text("import other\n" + source.replace("2 *", f"{factor} *"))
        command = [sys.executable, "-B", "-c", textwrap.dedent(code)]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    assert "raised" not in run(4, 2)
    assert run(4, 2) == ["False"]
    assert run(5, 2)[0] == run(4, 3)[0] == "raised"


class Side(IntEnum):
    TAKEN = 0


SIGN = 1


def countdown(number):
    return countdown(number - 1) if number else 0


def set_clock(policy, now):
    policy.clock = now


class Ordered(CompiledPolicy):
    FACTOR = 1

    def __init__(self, table):
        self.heap, self.clock = Heap(table.capacity), 0

    def on_release(self, table, blocks, request):
        for block in blocks:
            self.clock += 1
            self.heap.push(block, SIGN * self.FACTOR * (1 - 2 * Side.TAKEN.value) * self.clock)

    def on_claim(self, table, blocks):
        self.heap.remove_all(blocks)

    def evict(self, table, victims, now):
        for index in range(len(victims)):
            victims[index] = self.heap.pop()


def hits_under(policy):
    engine = SimEngine()
    engine.reset(TRACE, spec_of(POOL, PACED))
    engine.switch(policy)
    engine.finish()
    return engine.hit_tokens.sum()


def test_a_constant_that_changes_between_runs_counts_in_the_next(monkeypatch):
    lru = hits("lru", TRACE, POOL, PACED).sum()
    assert hits_under(Ordered) == lru
    monkeypatch.setattr(Ordered, "FACTOR", -1)
    assert hits_under(Ordered) != lru
    monkeypatch.setitem(globals(), "SIGN", -1)
    assert hits_under(Ordered) == lru
    monkeypatch.setitem(globals(), "Side", IntEnum("Side", {"TAKEN": 1}))
    assert hits_under(Ordered) != lru


def test_a_helper_may_neither_recurse_nor_cut_a_float_down():
    class Recursing(Ordered):
        def start(self, table, evictable, now):
            countdown(-1)

    class Cutting(Ordered):
        def start(self, table, evictable, now):
            set_clock(self, now)

    for policy, words in ((Recursing, "calls itself"), (Cutting, "clock is given a float")):
        with pytest.raises(WakmanError, match=rf"test_own_policies.py, line \d+: .*{words}"):
            hits_under(policy)


def test_the_example_of_a_compiled_policy_is_short():
    assert len((EXAMPLES / "gdsf.py").read_text().splitlines()) < 60
