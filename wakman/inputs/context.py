"""Holds traffic to the server's context, beyond which vLLM serves nothing."""

from dataclasses import replace

import numpy as np

from wakman.conf.traffic_schema import ModelSettings
from wakman.errors import WakmanError
from wakman.models.config import context_length, find_config, read_config
from wakman.traffic import Workload, generate
from wakman.traffic.reading.reader import LoadedTraffic

REJECTED = "The server would reject"
"""The first words of the finding that counts the requests beyond the context."""

_FEW = 0.01  # With more prompts than this beyond a model's own context, the server had another.


def within_context(traffic: LoadedTraffic, settings: ModelSettings) -> LoadedTraffic:
    """Leave out the prompts that the server would reject, and end replies where it would."""
    replica, *_ = traffic.replicas
    if replica.cache_tokens:  # A recording has only what its server took.
        longest = max(each.trace.prompt_tokens.max() for each in traffic.replicas)
        if settings.max_model_len and longest >= settings.max_model_len:
            raise WakmanError(
                f"the recorded server took a prompt of {longest:,} tokens, so its max_model_len "
                f"was above {settings.max_model_len:,}; leave that key out"
            )
        return traffic
    trace, limit = replica.trace, _limit(settings)
    if not limit or (trace.prompt_tokens + trace.output_tokens).max() <= limit:
        return traffic
    fits, findings = trace.prompt_tokens < limit, list(traffic.findings)
    beyond = f"{np.count_nonzero(~fits):,} of the {len(trace):,} prompts"
    if not fits.any() or (not settings.max_model_len and np.mean(~fits) > _FEW):
        raise WakmanError(
            f"{beyond} exceed the model's context of {limit:,} tokens; give the server's own as "
            "max_model_len=N, and any prompts beyond that are left out as rejected"
        )
    if not fits.all():
        findings.append(f"{REJECTED} {beyond}, which exceed {limit:,} tokens, so they are left out")
    trace = trace.select(fits)
    outputs = np.minimum(trace.output_tokens, limit - trace.prompt_tokens)
    if cut := np.count_nonzero(outputs < trace.output_tokens):
        findings.append(f"The context of {limit:,} tokens ends {cut:,} of the replies early")
    return replace(
        traffic,
        replicas=[replica._replace(trace=trace.with_outputs(outputs))],
        findings=findings,
        labels={name: of._replace(codes=of.codes[fits]) for name, of in traffic.labels.items()},
        has_delay=None if traffic.has_delay is None else traffic.has_delay[fits],
    )


def check_workload(workload: Workload, settings: ModelSettings) -> None:
    """Refuse a workload of which the server would reject more than a few prompts."""
    if not (limit := _limit(settings)):
        return
    for name, (each, mix) in workload.scenarios().items():
        if (share := np.mean(generate(each, 0, mix).prompt_tokens >= limit)) > _FEW:
            raise WakmanError(
                f"{share:.0%} of the prompts of {name} exceed the context of {limit:,} tokens; "
                "give the server's own as max_model_len=N, or choose a workload with shorter ones"
            )


def _limit(settings: ModelSettings) -> int:
    """Return the most tokens of a request, or 0 if nothing tells."""
    config = settings.model and find_config(settings.model)
    return settings.max_model_len or (context_length(read_config(config)) if config else 0)
