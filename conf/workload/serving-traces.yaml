# @package _global_
# The second part of the suite: real traffic, from the folder `traces` that `wakman fetch` fills.
defaults:
  - override /timing: batched
  - override /arms: serving

workload:
  name: serving-traces
  suite: serving-traces-2
