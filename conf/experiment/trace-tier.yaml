# @package _global_
# Eviction alone, in the pool and in a CPU tier of three times its size.
defaults:
  - _sessions
  - override /arms: all

cache:
  cpu_tokens: 3145728
agents: [lru, s3fifo, arc, lirs, auto]

hydra:
  sweeper:
    params:
      load.users: 24,48,64
