"""A selector: follow the arm whose shadow leads, but only once it has led for a while."""

from wakman.selection import Selector, register_selector


@register_selector("sticky_leader")
class StickyLeader(Selector):
    def __init__(self, arms, patience=4):
        self.arms, self.patience = arms, patience

    def start(self):
        self.steps_behind = 0

    def choose(self, monitor):
        current, hits = monitor.arm or 0, monitor.evidence("fast").hits
        self.steps_behind = self.steps_behind + 1 if hits.max() > hits[current] else 0
        if self.steps_behind < self.patience:
            return current
        self.steps_behind = 0
        self.reason = f"the last arm was behind for {self.patience} steps"
        return hits.argmax()
