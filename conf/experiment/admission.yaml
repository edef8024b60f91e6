# @package _global_
# Admission against the collapse, on generated coding agents.
defaults:
  - override /workload: coding-agents
  - override /timing: batched
  - override /arms: serving

cache:
  tokens: 1048576
load:
  seconds: 7200
  warm_up_seconds: 1200
agents: [lru, lru+cached_first, lru+aimd, auto]
seeds: [0, 1, 2, 3, 4]

hydra:
  sweeper:
    params:
      load.users: 8,16,24,32
