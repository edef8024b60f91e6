"""The engines' statuses as Prometheus metrics. docs/monitoring.md lists them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from wakman.admission_config import HOLD_BUCKETS
from wakman.control.settings import MODES
from wakman.vllm.state import State

GUARD_STATES = ("watching", "paused", "holding", "off")

Status = Mapping[str, Any]

# The name, the place in a status, and the help. A name that ends in _total is a counter.
_PLAIN = (
    ("switches_total", "switches", "Changes of policy"),
    ("fallbacks_total", "fallbacks", "Faults after which eviction is stock"),
    ("guard_trips_total", "guard.trips", "Times that the guard returned to LRU"),
    ("requests_total", "counted.requests", "Requests admitted, each counted once"),
    ("prompt_tokens_total", "counted.prompt_tokens", "Prompt tokens admitted"),
    ("hit_tokens_total", "counted.hit_tokens", "Prompt tokens found in this engine's pool"),
    ("shed_requests_total", "shed_requests", "Requests that the shadows had no time for"),
    ("compared_prompt_tokens_total", "compared.prompt_tokens", "Prompt tokens set against LRU"),
    ("compared_hit_tokens_total", "compared.hit_tokens", "Of those, the live pool's hits"),
    ("lru_hit_tokens_total", "compared.lru_hit_tokens", "Of those, an exact shadow LRU's hits"),
    ("tokens_saved", "tokens_saved", "Hits on the GPU beyond LRU's since the start; may fall"),
    ("prefill_tokens_saved", "prefill_tokens_saved", "Prefill saved against stock with its tier"),
    ("loaded_tokens_saved", "loaded_tokens_saved", "Loads from the CPU tier saved against stock"),
    ("cpu_hit_tokens_total", "cpu_tier.hit_tokens", "Compared tokens found in the CPU tier"),
    ("lru_cpu_hit_tokens_total", "cpu_tier.lru_hit_tokens", "Those that stock would find there"),
    ("settings_file_bad", "settings_file.problem", "1 while the settings file cannot be used"),
    ("pinned", "pinned", "1 while an operator has pinned the policy"),
    ("recorded_requests_total", "recording.requests", "Requests written to the recording"),
    ("recording_stopped", "recording.stopped", "1 once the recording has stopped"),
    ("forecast_log_loss", "predictor.log_loss", "Of the forecasts of returns since the start"),
    ("forecast_constant_log_loss", "predictor.constant_log_loss", "That of the best constant"),
    ("forecast_calibration_error", "predictor.calibration_error", "Their mean bias, from 0 to 1"),
    ("overloaded", "load.overloaded", "1 while requests wait over 5 s to start"),
    ("thrashing", "load.thrashing", "1 while requests queue and much is computed a second time"),
    ("recomputed_share", "load.recomputed_share", "Of recent prompt tokens, those that were lost"),
    ("admission_wait_seconds", "load.wait_seconds", "Mean wait of recent starts, or of the queue"),
    ("admission_on", "settings.admission.value", "1 while admission is turned on"),
    ("holding_requests", "admission.holding", "Waiting requests that were held back or passed"),
    ("longest_hold_seconds", "admission.longest_hold_seconds", "The longest wait among those"),
    (
        "max_hold_seconds",
        "admission.bound_seconds",
        "The wait after which nothing passes a request",
    ),
    ("held_requests_total", "admission.held_requests", "Started requests that had been held"),
    ("held_seconds_total", "admission.held_seconds", "The sum of their waits"),
    ("overdue_requests_total", "admission.overdue_requests", "Those that waited all of max_hold"),
    ("abandoned_requests_total", "admission.abandoned_requests", "Held, and their clients hung up"),
    ("demand", "admission.demand", "How many replicas like this one its clients need"),
    ("hold_guard_trips_total", "hold_guard.trips", "Times that the guard let all requests go"),
)
_MODELLED = (
    ("prefill_seconds_total", "Modelled seconds of prefill for the compared requests' misses"),
    ("prefill_seconds_saved_total", "Modelled seconds of prefill that the live pool's hits saved"),
    ("lru_prefill_seconds_saved_total", "Modelled seconds that an exact shadow LRU's hits saved"),
    ("prefill_seconds_saved_over_lru", "Modelled seconds saved against LRU since the start"),
)
_BY_SHADOW = (
    ("shadow_prompt_tokens_total", "prompt_tokens", "Prompt tokens that a shadow saw"),
    ("shadow_hit_tokens_total", "hit_tokens", "Of those, its hits"),
    ("shadow_hit_rate", "hit_rate", "Its hit rate since the start"),
    ("shadow_tokens_saved", "tokens_saved", "Its hits beyond the LRU shadow's since the start"),
)
_BY_CAUSE = (
    ("holds", "holding_by_reason", "reason", "The held requests, by why they wait"),
    ("refused_requests_total", "refused_requests", "cause", "Requests that were told to retry"),
)
_BY_GROUP = {
    "prompt_tokens": "Prompt tokens set against LRU",
    "hit_tokens": "Of those, the live pool's hits",
    "lru_hit_tokens": "Of those, an exact shadow LRU's hits",
}


def render(statuses: Sequence[Status], model_name: str = "") -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(statuses, model_name))
    return generate_latest(registry)


class _Collector:
    def __init__(self, statuses: Sequence[Status], model_name: str) -> None:
        self._statuses = statuses
        self._shared = {"model_name": model_name} if model_name else {}

    def collect(self) -> Iterator[Metric]:
        modelled = (
            (f"modelled_{name}", f"modelled.{name.removesuffix('_total')}", help_text)
            for name, help_text in _MODELLED
        )
        for name, place, help_text in (*_PLAIN, *modelled):
            family = self._family(name, help_text)
            for status in self._statuses:
                if (value := _find(status, place)) is not None:
                    number = bool(value) if isinstance(value, str) else value
                    family.add_metric(self._labels(status), number)
            yield family
        for name, key, help_text in _BY_SHADOW:
            yield self._labelled(name, help_text, "policy", "shadows", key)
        for label in ("type", "tenant"):
            for key, help_text in _BY_GROUP.items():
                yield self._labelled(f"{label}_{key}_total", help_text, label, f"{label}s", key)
        for name, key, label, help_text in _BY_CAUSE:
            family = self._family(name, help_text, label)
            for status in self._statuses:
                for value, count in (_find(status, f"admission.{key}") or {}).items():
                    family.add_metric(self._labels(status, value), count)
            yield family
        yield self._holds()
        yield self._states("mode", "mode", [state.value for state in State])
        yield self._states("wanted_mode", "settings.mode.value", MODES)
        yield self._states("guard", "guard.state", GUARD_STATES)
        yield self._states("policy", "policy", ["stock"], others="policies")
        yield self._states("selector", "selector", [], others="selectors")

    def _holds(self) -> Metric:
        help_text, labels = "The waits of held requests that started", ["engine", *self._shared]
        family = HistogramMetricFamily("wakman_hold_seconds", help_text, labels=labels)
        bounds = [*map(str, HOLD_BUCKETS), "+Inf"]
        for status in self._statuses:
            if admission := status.get("admission"):
                buckets = list(zip(bounds, accumulate(admission["hold_counts"]), strict=True))
                family.add_metric(self._labels(status), buckets, admission["held_seconds"])
        return family

    def _labels(self, status: Status, *own: str) -> list[str]:
        return [str(status["engine"]), *self._shared.values(), *own]

    def _labelled(self, name: str, help_text: str, label: str, place: str, key: str) -> Metric:
        family = self._family(name, help_text, label)
        for status in self._statuses:
            for value, sums in status.get(place, {}).items():
                family.add_metric(self._labels(status, value), sums[key])
        return family

    def _states(self, name: str, place: str, states: Sequence[str], others: str = "") -> Metric:
        family = self._family(name, f"1 for the current {name}, and 0 for the others", name)
        for status in self._statuses:
            current = _find(status, place)
            for state in filter(None, dict.fromkeys([*states, *status.get(others, ()), current])):
                family.add_metric(self._labels(status, state), state == current)
        return family

    def _family(self, name: str, help_text: str, *labels: str) -> Any:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        return kind(f"wakman_{name}", help_text, labels=["engine", *self._shared, *labels])


def _find(status: Any, place: str) -> Any:
    for key in place.split("."):
        status = status.get(key) if status else None
    return status
