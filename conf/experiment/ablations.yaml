# @package _global_
# The paper's four ablations, one parameter at a time.
defaults:
  - override /workload: ablations
  - override /cache: paper
  - override /arms: paper

agents: [lru, s3fifo_drain]
seeds: [0, 1, 2, 3, 4]
