"""The time that a step of a batching engine takes, and the file that stores its terms."""

import json
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from wakman.errors import WakmanError, unknown
from wakman.files import expand_home
from wakman.versions import check_version

FORMAT, FORMAT_VERSION = "wakman-costs", 2
PRESETS = Path(__file__).parent / "presets"
NAME = "name"
"""The key under which a mapping of costs may give the name that reports show for it."""

REQUIRED_TERMS = ("step", "weights", "per_token", "per_pair", "per_context")
SHARES = ("expert_share", "contention")
_NOT_TIMES = (*SHARES, "fitted_context", "least_chunk", "large_batch")
MEASURED_CONTENTION = 0.46
"""The `contention` of the steps that we timed on an H200, for costs whose data do not tell it."""


class Costs(NamedTuple):
    """The terms of a step's time, in seconds. docs/costs.md gives the formula."""

    step: float
    """The fixed time of every step."""
    weights: float
    """The time to read the weights that every token needs, which overlaps with computing."""
    per_token: float
    """The time to compute one token, without its attention."""
    per_pair: float
    """The time for each pair of a prefilled token and a token that it attends to."""
    per_context: float
    """The time for each token whose keys and values the step reads."""
    per_loaded: float = 0.0
    """The time to load one token from a CPU tier. A load holds up no step."""
    experts: float = 0.0
    """The time to read all the experts of a mixture. A small batch needs only some of them."""
    expert_share: float = 0.0
    """The share of the experts that one token needs."""
    latency: float = 0.0
    """The time from a request's client to the scheduler, which holds up no step."""
    fitted_context: float = 0.0
    """The tokens of the longest request in the fit, or 0 if the costs were not fitted."""
    contention: float = 0.0
    """How much reading weights and computing slow each other. At 0 the longer one hides the other,
    and at 1 their times add up."""
    least_chunk: float = 0.0
    """A smaller chunk of a prefill attends as slowly as one of this many tokens."""
    large_batch: float = 0.0
    """A step with more requests than this pays `per_large_context`."""
    per_large_context: float = 0.0
    """The time that a large batch adds to `per_context`."""

    def floor(self, tokens: int) -> float:
        """Return the time of a step with this many tokens, without attention."""
        reading = self.weights
        if self.experts:
            reading += self.experts * (1.0 - (1.0 - self.expert_share) ** float(tokens))
        longer = max(reading, self.per_token * tokens)
        if self.contention and longer:
            ratio = min(reading, self.per_token * tokens) / longer
            longer *= (1.0 + ratio ** (1 / self.contention)) ** self.contention
        return self.step + longer

    def attention(self, pairs: float, context: float, requests: int) -> float:
        """Return the time of a step's attention. `pairs` includes any `padding`."""
        per_context = self.per_context + self.per_large_context * (requests > self.large_batch)
        return self.per_pair * pairs + per_context * context

    def pairs(self, computed: int, tokens: int) -> float:
        """Return the attention pairs of a chunk of `tokens` that follows `computed` tokens."""
        return tokens * (computed + tokens / 2) if tokens > 1 else 0.0

    def padding(self, computed: int, tokens: int) -> float:
        """Return the pairs that a small chunk pays for and does not need."""
        return max(self.least_chunk - tokens, 0.0) * computed if tokens > 1 else 0.0

    def scaled(self, factor: float) -> "Costs":
        """Return the costs of an engine that takes this many times as long."""
        times = (name for name in self._fields if name not in _NOT_TIMES)
        return self._replace(**{name: getattr(self, name) * factor for name in times})


REFERENCE = Costs(
    step=0.002, weights=0.0146, per_token=8e-5, per_pair=1.5e-9, per_context=3.4e-8, per_loaded=2e-6
)
"""A roofline of a dense 70B model on four H100s, frozen so that results stay comparable."""


def step_seconds(costs: Costs, requests: Collection[Sequence[int]]) -> float:
    """Return the time of a step, given each request's computed tokens and those that it adds."""
    context, tokens = map(sum, zip(*requests, strict=True))
    pairs = sum(costs.pairs(*each) for each in requests)
    pairs += sum(costs.padding(*each) for each in requests)
    return costs.floor(tokens) + costs.attention(pairs, context, len(requests))


def preset_names() -> list[str]:
    return ["reference", *sorted(path.stem for path in PRESETS.glob("*.json"))]


def load_costs(source: Any) -> Costs:
    """Return the costs of a preset, a file, a calibration's folder, or changes to `reference`."""
    if isinstance(source, Costs):
        source = source._asdict()
    if isinstance(source, Mapping):
        terms = {name: value for name, value in source.items() if name != NAME}
        return _checked(REFERENCE._asdict() | terms, "timing.costs")
    if not isinstance(source, str | PathLike):
        raise WakmanError(f"timing.costs must be a name or a file, not {source!r}")
    return REFERENCE if source == "reference" else _read(costs_file(source))


def costs_file(source: str | PathLike[str]) -> Path:
    if source in preset_names():
        return PRESETS / f"{source}.json"
    path = Path(expand_home(Path(source)))
    if not path.exists():
        raise unknown("costs", str(source), [*preset_names(), "or the path of a costs.json"])
    return path / "costs.json" if path.is_dir() else path


def costs_json(costs: Costs, **facts: Any) -> str:
    """Return the text of a costs file. `facts`, such as a source and an error, are for people."""
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **costs._asdict()}
    return json.dumps(content | {"about": facts}, indent=2, allow_nan=False) + "\n"


def _read(path: Path) -> Costs:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise WakmanError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise WakmanError(f"{path} is no costs file, since it is not JSON: {error}") from None
    if not isinstance(content, dict) or content.pop("format", FORMAT) != FORMAT:
        raise WakmanError(f"{path} is no costs file, as `wakman calibrate` writes them")
    check_version(content.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    if missing := [name for name in REQUIRED_TERMS if name not in content]:
        raise WakmanError(f"{path} is no whole costs file: it lacks {', '.join(missing)}")
    content.pop("about", None)
    return _checked(content, str(path))


def _checked(terms: Mapping[str, Any], where: str) -> Costs:
    for name, value in terms.items():
        if name not in Costs._fields:
            raise unknown(f"cost in {where}", name, Costs._fields)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not (is_number and 0 <= value < 1e9):
            raise WakmanError(f"{where}: {name} must be finite and 0 or more, not {value!r}")
    costs = Costs(**{name: float(value) for name, value in terms.items()})
    for name in SHARES:
        if (share := getattr(costs, name)) > 1:
            raise WakmanError(f"{where}: {name} must be 1 at most, not {share}")
    if not costs.floor(1) > 0:
        raise WakmanError(f"{where}: a step must take some time; raise step, weights or per_token")
    return costs
