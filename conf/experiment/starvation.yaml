# @package _global_
# Policies that shut some requests out, and serve the rest as `reserve` does.
defaults:
  - override /workload: serving

extensions: [scripts/research/starving.py]
agents:
  - lru
  - auto
  - return_time+starve(size=30000)
  - return_time+starve(size=100000)
  - return_time+starve(work=8000)
  - return_time+starve(work=50000)
  - return_time+starve(late=5)
  - return_time+starve(late=30)
seeds: [0, 1]
