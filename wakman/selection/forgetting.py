"""The half-life of the evidence on a policy, measured in traffic and not in time."""

REQUESTS, POOLS = 500, 2


def half_lives(requests: float, written_tokens: float, pool_tokens: int) -> float:
    """Return how often evidence halves over a stretch of traffic.

    A half-life has enough requests to tell a lead from noise, and enough new tokens to fill the
    pool a few times, since a choice of victim shows only when its block would have returned.
    """
    return min(requests / REQUESTS, written_tokens / (POOLS * pool_tokens))
