# @package _global_
# The frozen suite of the serving benchmark. Each scenario has its own pool, costs and load.
defaults:
  - override /timing: batched
  - override /arms: serving

workload:
  name: serving
  suite: serving-2
