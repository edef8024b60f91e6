# @package _global_
# For training on the serving task: each episode draws its own pool, costs, traffic and load.
defaults:
  - override /timing: batched
  - override /arms: serving

workload:
  name: serving-random
  suite: serving-random-2
