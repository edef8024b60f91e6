"""Admission policies that start the oldest request, and pace every prefill alike."""

from wakman.admission import AdmissionPolicy, CompiledAdmissionPolicy, register_admission


@register_admission("drip")
class Drip(AdmissionPolicy):
    def __init__(self, tokens=8):
        self.tokens = tokens

    def pick(self, waiting, server):
        return 0

    def chunk(self, request, waiting, server):
        return self.tokens


@register_admission("compiled_drip")
class CompiledDrip(Drip, CompiledAdmissionPolicy):
    pass
