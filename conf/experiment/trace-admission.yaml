# @package _global_
# Admission against the collapse, on real conversations, beside its rivals under the same bound.
defaults:
  - _sessions

agents:
  - lru
  - lru+cached_first
  - lru+cap
  - lru+aimd
  - lru+thunder_agent
  - auto

hydra:
  sweeper:
    params:
      load.users: 8,16,24,48,96
