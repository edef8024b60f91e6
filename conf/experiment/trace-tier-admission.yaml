# @package _global_
# As trace-tier, with admission that sees both tiers.
defaults:
  - _sessions

cache:
  cpu_tokens: 3145728
agents: [lru, lru+cached_first, lru+cap(limit=24), lru+thunder_agent, auto]

hydra:
  sweeper:
    params:
      load.users: 24,48,96
