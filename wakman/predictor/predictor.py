"""The predictor, which listens to a pool and forecasts each segment's hit density at any age.

    on release:  train the model on a few past segments, and judge the forecasts that are due
                 cut the blocks into segments (segments.py), and score each (hazard.py)
    on return:   note the age at which a segment's blocks came back, whether cached or ghosts

Each release does a bounded share of the training, so no call takes long. No time scale is fixed:
the bins of age, and the stretch of the past that the model learns from, follow the pool's turnover.
"""

import numpy as np

from wakman.arrays import NONE, Int32s
from wakman.cache.policy import CompiledPolicy, Request
from wakman.cache.table import BlockTable
from wakman.jit import subroutine
from wakman.predictor import features
from wakman.predictor.hazard import BINS, TURNOVER_OCTAVES, HazardModel, bin_of
from wakman.predictor.lru_model import LruModel
from wakman.predictor.scores import Scores
from wakman.predictor.segments import SHARED, Segments, kind_of, octaves_of, seconds_of
from wakman.predictor.turnover import Turnover

UNIT, RELEASES, _OLDEST, _SEED = range(4)
MAX_UNIT = 46

# A release trains for one step, and one more for every few blocks, so that learning stays a small
# part of a pool's work at any block size. The limit on the steps falls from the first to the last,
# and is halfway after `_HALFWAY` releases.
_BLOCKS_A_STEP, _FIRST_LIMIT, _LAST_LIMIT, _HALFWAY = 8, 32, 12, 1500
_MIN_SEGMENTS, _TURNOVERS = 2000, 12  # Training draws from the longer of these two stretches.
_HYSTERESIS = 0.75  # In octaves. With less than a half, the unit would swing to and fro.


class Predictor(CompiledPolicy):
    """A listener that evicts nothing. All its state is in arrays, so that a policy can share it."""

    def __init__(self, table: BlockTable, without: str = "") -> None:
        self.segments, self.turnover = Segments(table), Turnover()
        slots = len(self.segments.records)
        self.lru, self.scores = LruModel(slots), Scores(slots)
        self.model = HazardModel(features.ROWS)
        self.features = np.zeros((slots, features.FEATURES), np.float32)
        self.curves = np.empty((slots, BINS), np.float32)
        """Each segment's hit density by age, in the unit that the model had when it was scored."""
        self.units = np.zeros(slots, np.int8)
        self.counts = np.array([0, 0, 1, 1], np.int64)
        """Four numbers, by `UNIT`, `RELEASES`, `_OLDEST` and `_SEED`.

        These are the model's unit of age in octaves, the releases trained on, the oldest serial to
        train on, and the state of the random generator.
        """
        self.is_shown, self.sees_replies = features.shown(without), without != "replies"

    def on_release(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        group = table.group[blocks[0]]
        if group == 0:
            if request.number == NONE and self.segments.is_awaited(table.content[blocks[0]]):
                # A connector has only held these blocks since their release.
                self.lru.renew(table, self.segments, blocks)
                return
            self._follow_turnover(table, request.now)
            self.scores.judge(self.segments, request.now)
            self.counts[RELEASES] += 1
            extra = (_FIRST_LIMIT - _LAST_LIMIT) * _HALFWAY // (_HALFWAY + self.counts[RELEASES])
            self.train(min(1 + len(blocks) // _BLOCKS_A_STEP, _LAST_LIMIT + extra), request.now)
            self._cut_into_segments(table, blocks, request)
        elif group >= table.layout.full_groups:
            self.lru.add_windows(table, self.segments, blocks)

    def on_hit(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self._note_returns(table, blocks, True, request)

    def on_store(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        self._note_returns(table, blocks, False, request)
        self.lru.evict(table, self.segments)

    def releases(self) -> int:
        """Return how many releases the model has trained on, any in a loaded file included."""
        return int(self.counts[RELEASES])

    def sees_all(self) -> bool:
        return self.sees_replies and bool(self.is_shown.all())

    def hit_density(self, slot: int, now: float) -> float:
        """Return the hits that a segment's block promises for each second that it is held."""
        age = now - self.segments.records[slot]["released"]
        age_bin, curve = bin_of(octaves_of(age) - self.units[slot]), self.curves[slot]
        low = int(age_bin)
        if low >= BINS - 1:
            return 0.0
        density = curve[low] + (age_bin - low) * (curve[low + 1] - curve[low])
        return density / seconds_of(self.units[slot])

    def score(self, slot: int) -> None:
        """Bring a segment's forecast up to date with the model."""
        self.model.score(self.features[slot], self.curves[slot])
        self.units[slot] = self.counts[UNIT]

    @subroutine
    def train(self, steps: int, now: float) -> None:
        """Train on random past segments, mostly recent ones, so that the model follows change."""
        segments, unit, newest = self.segments, self.counts[UNIT], self.segments.newest[0]
        span = newest + 1 - self._oldest_to_learn_from(now)
        for _ in range(steps if newest else 0):
            slot = segments.place_of(newest - int(span * self._random() ** 2))
            segment = segments.records[slot]
            watched_bins = int(bin_of(octaves_of(now - segment["released"]) - unit))
            returned = segment["returned"]
            return_bin = int(bin_of(segment["return_octaves"] / max(returned, 1) - unit))
            if watched_bins:
                share = returned / segment["blocks"]
                self.model.train_step(self.features[slot], watched_bins, return_bin, share)

    @subroutine
    def _note_returns(
        self, table: BlockTable, blocks: Int32s, is_hit: bool, request: Request
    ) -> None:
        group = table.group[blocks[0]]
        if group == 0:
            self.lru.take(table, self.segments, blocks, is_hit)
            self.segments.note_returns(table, blocks, request)
        elif group >= table.layout.full_groups and is_hit:
            self.lru.take_windows(table, self.segments, blocks)

    def _follow_turnover(self, table: BlockTable, now: float) -> None:
        self.turnover.follow(table, now)
        wanted = min(octaves_of(self.turnover.seconds()) - TURNOVER_OCTAVES, MAX_UNIT)
        if abs(wanted - self.counts[UNIT]) > _HYSTERESIS:
            self.model.shift(round(wanted) - self.counts[UNIT])
            self.counts[UNIT] = round(wanted)

    @subroutine
    def _cut_into_segments(self, table: BlockTable, blocks: Int32s, request: Request) -> None:
        """Go from the head, and cut wherever the kind or the popularity changes."""
        segments, end = self.segments, len(blocks)
        lineage, horizon = segments.lineage_of(request), self._horizon(request.now)
        prompt = request.prompt_tokens if self.sees_replies and request.number != NONE else 2**62
        while end:
            first, head = end - 1, blocks[end - 1]
            kind = kind_of(table, head, lineage.turn, prompt)
            while (
                first
                and kind_of(table, blocks[first - 1], lineage.turn, prompt) == kind
                and (kind != SHARED or 2 * table.uses(blocks[first - 1]) >= table.uses(head))
            ):
                first -= 1
            self.lru.evict(table, segments)
            slot = segments.add(kind, table, blocks[first:end], request.now, lineage)
            self.lru.add(segments, segments.newest[0], (end - first) * table.layout.full_groups)
            features.measure(
                segments.records[slot], table.block_size, request, lineage, self.features[slot]
            )
            features.place(kind, self.is_shown, self.features[slot])
            self.score(slot)
            self.scores.note(slot, self.model.chance_within(horizon), self.counts[UNIT] + horizon)
            end = first

    def _horizon(self, now: float) -> int:
        """Return a turnover in octaves of the unit, or less if segments are forgotten sooner."""
        segments = self.segments
        halfway = segments.newest[0] - len(segments.records) // 2
        if halfway < 1:
            return TURNOVER_OCTAVES
        lasting = octaves_of(now - segments.records[segments.place_of(halfway)]["released"])
        return min(max(int(lasting) - self.counts[UNIT], 0), TURNOVER_OCTAVES)

    def _oldest_to_learn_from(self, now: float) -> int:
        segments, since = self.segments, now - _TURNOVERS * self.turnover.seconds()
        oldest = max(self.counts[_OLDEST], segments.newest[0] + 1 - len(segments.records))
        last = min(oldest + 16, segments.newest[0] + 1 - _MIN_SEGMENTS)  # Advance by 16 at most.
        while oldest < last and segments.records[segments.place_of(oldest)]["released"] < since:
            oldest += 1
        self.counts[_OLDEST] = oldest
        return oldest

    def _random(self) -> float:
        """Draw from 0 to 1 with a private Park-Miller generator, so that runs repeat."""
        self.counts[_SEED] = self.counts[_SEED] * 48_271 % 2_147_483_647
        return self.counts[_SEED] / 2_147_483_647
