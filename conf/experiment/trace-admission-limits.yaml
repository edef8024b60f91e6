# @package _global_
# Where the headline's gain shrinks: with costs that are fitted to real H100s, and with more users.
defaults:
  - _sessions

agents:
  - lru
  - lru+cached_first
  - return_time+aimd
  - return_time+cap(limit=8)
  - return_time+cap(limit=9)
  - return_time+cap(limit=10)
  - return_time+cap(limit=11)
  - return_time+cap(limit=12)
  - auto

hydra:
  sweeper:
    params:
      timing.costs: reference,llama-3.1-70b-h100-sxm-fp8-tp4
      load.users: 24,48
