# @package _global_
# Pools from a quarter to four times the default, in coarse blocks to save time.
block_size: 128
agents: [lru, s3fifo_drain, arc, return_time]
arms: [lru, s3fifo_drain, arc, return_time]
seeds: [0, 1, 2, 3, 4]

hydra:
  sweeper:
    params:
      cache.tokens: 131072,262144,524288,1048576,2097152
