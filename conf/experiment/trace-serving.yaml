# @package _global_
# The suite's second part: real traffic, on which nothing was trained.
defaults:
  - _benchmark
  - override /workload: serving-traces
