"""An admission policy that holds every request, and keeps what it was shown."""

from typing import ClassVar

from wakman.admission import AdmissionPolicy, register_admission


@register_admission("hold_all")
class HoldAll(AdmissionPolicy):
    seconds = 30.0
    seen: ClassVar = []

    def pick(self, waiting, server):
        self.seen.append((waiting, server))
        return -1


@register_admission("watcher")
class Watcher(HoldAll):
    def pick(self, waiting, server):
        return super().pick(waiting, server) + 1


@register_admission("says")
class Says(AdmissionPolicy):
    def __init__(self, answer=0):
        self.answer = answer

    def pick(self, waiting, server):
        return self.answer
