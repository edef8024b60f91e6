"""A workload: short questions about documents, of which a few are popular."""

import numpy as np

from wakman.traffic import Trace, register_workload


@register_workload("documents")
def documents(workload, rng, count=200, blocks=400):
    arrival = np.sort(rng.uniform(0, workload.seconds, int(workload.rate * workload.seconds)))
    document = (rng.zipf(1.2, len(arrival)) - 1) % count
    # A hash for each full block. Question and answer together fill none, so they have no hash.
    hashes = (document[:, None] * blocks + np.arange(blocks)).ravel()
    prompt_tokens = np.full(len(arrival), blocks * workload.block_size + 1)
    output_tokens = np.full(len(arrival), workload.block_size - 2)
    return Trace(arrival, prompt_tokens, output_tokens, hashes, workload.block_size)
