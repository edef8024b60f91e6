# @package _global_
# return_time without each group of its features, in coarse blocks to save time.
block_size: 128
agents: [lru]
arms:
  - lru
  - return_time
  - {policy: return_time, without: replies}
  - {policy: return_time, without: turns}
  - {policy: return_time, without: gaps}
  - {policy: return_time, without: lengths}
  - {policy: return_time, without: sharing}
seeds: [0, 1, 2, 3, 4]
