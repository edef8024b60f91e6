"""The comparisons in `results/`, by the name of each one's folder."""

_SEEDS = "seeds=[0,1,2,3,4]"
KNOWN = ("lru", "s3fifo", "s3fifo_drain", "arc", "lfu", "sieve", "lirs", "slru")
"""The baseline is the best of these on each piece of work."""
_KNOWN = ",".join(KNOWN)

TRACE_POOLS = {
    "mooncake/conversation.jsonl": (512_000, 1_536_000, 5_120_000, 15_360_000),
    "weka/agents.jsonl.gz": (512_000, 1_024_000, 2_048_000),
}
POOL_TOKENS = (131_072, 262_144, 524_288, 1_048_576, 2_097_152)
_HIDDEN = ",".join(
    f"{{policy:return_time,without:{group}}}"
    for group in ("replies", "turns", "gaps", "lengths", "sharing")
)


def trace_run(path: str, tokens: int, part: str) -> str:
    return f"traces/{path.split('/')[1].split('.')[0]}-{tokens}-{part}"


EXPERIMENTS = {
    "deployment": f"agents=[{_KNOWN},return_time,auto,ppo] {_SEEDS}",
    "policy-intact": f"replies=intact agents=[lru,return_time] arms=[lru] {_SEEDS}",
    "deployment-intact": f"replies=intact agents=[lru,arc,return_time,auto,ppo] {_SEEDS}",
    **{
        trace_run(path, tokens, part): f"trace=traces/{path} timing=serial cache.tokens={tokens} "
        f"agents=[{_KNOWN},return_time,auto,ppo,belady] warm_up={warm_up}"
        for path, sizes in TRACE_POOLS.items()
        for tokens in sizes
        for part, warm_up in (("whole", 0), ("later", 0.5))
    },
    "selection-paper": "arms=paper "
    f"agents=[lru,s3fifo_drain,wakman,wakman_tuned,auto,linucb,thompson,ppo] {_SEEDS}",
    "selection-classic": "arms=classic "
    f"agents=[lru,arc,wakman_tuned,auto,linucb,thompson,ppo] {_SEEDS}",
    "drift-classic": "workload=drift arms=classic "
    f"agents=[lru,s3fifo_drain,s3fifo,arc,wakman_tuned,auto,linucb,thompson,ppo] {_SEEDS}",
    "drift-all": f"workload=drift agents=[lru,arc,return_time,auto,linucb,thompson,ppo] {_SEEDS}",
    "paper": f"cache=paper arms=paper agents=[lru,s3fifo_drain,wakman] {_SEEDS}",
    "ablations": f"workload=ablations cache=paper arms=paper agents=[lru,s3fifo_drain] {_SEEDS}",
    "features": f"block_size=128 agents=[lru] arms=[lru,return_time,{_HIDDEN}] {_SEEDS}",
    **{
        f"pools/{tokens}": f"block_size=128 cache.tokens={tokens} "
        f"arms=[lru,s3fifo_drain,arc,return_time] agents=[lru] {_SEEDS}"
        for tokens in POOL_TOKENS
    },
}
