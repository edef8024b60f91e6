# @package _global_
# The paper's table, on its own cache layout.
defaults:
  - override /cache: paper
  - override /arms: paper

agents: [lru, s3fifo_drain, wakman]
seeds: [0, 1, 2, 3, 4]
