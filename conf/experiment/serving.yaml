# @package _global_
# The serving benchmark: every selector, controller and admission policy on the frozen suite.
defaults:
  - _benchmark
  - override /workload: serving
