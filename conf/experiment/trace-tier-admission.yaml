# @package _global_
# As trace-tier, with admission that sees both tiers.
defaults:
  - _sessions

cache:
  cpu_tokens: 3145728
agents: [lru, lru+cached_first, return_time+aimd, return_time+cap(limit=24), auto]

hydra:
  sweeper:
    params:
      load.users: 24,48,64
      max_hold: 300,900
