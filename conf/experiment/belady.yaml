# @package _global_
# Where return_time loses to a policy that knows the future, by type of request.
workload:
  mixes: [30-30-40]
agents: [lru, return_time, belady, infinite]
arms: [lru]
seeds: [0, 1, 2, 3, 4]
