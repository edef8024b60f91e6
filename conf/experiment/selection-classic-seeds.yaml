# @package _global_
# PPO from two more training seeds, on the traffic of selection-classic.
agents:
  - results/selectors/ppo-classic-1.safetensors
  - results/selectors/ppo-classic-2.safetensors
arms: [lru]
seeds: [0, 1, 2, 3, 4]
