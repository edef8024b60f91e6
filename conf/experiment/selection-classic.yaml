# @package _global_
# Which selector is best over four known policies.
defaults:
  - override /arms: classic

agents: [lru, arc, wakman_tuned, auto, linucb, thompson, ppo, oracle]
seeds: [0, 1, 2, 3, 4]
