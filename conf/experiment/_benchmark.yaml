# @package _global_
# The agents of the serving benchmark. The files are further learners, and further training seeds.
agents:
  - lru
  - return_time+cached_first
  - return_time+cap
  - return_time+aimd
  - wakman
  - wakman_tuned
  - dither
  - threshold
  - auto
  - linucb
  - thompson
  - ppo
  - tuned
  - learned
  - results/selectors/learned-1.safetensors
  - results/selectors/learned-2.safetensors
  - results/selectors/learned-3.safetensors
  - results/selectors/learned-4.safetensors
  - results/selectors/cma.safetensors
  - results/selectors/ppo-control.safetensors
seeds: [0, 1, 2, 3, 4]
