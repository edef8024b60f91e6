# @package _global_
# PPO from two more training seeds, on the traffic of deployment.
agents:
  - results/selectors/ppo-all-1.safetensors
  - results/selectors/ppo-all-2.safetensors
arms: [lru]
seeds: [0, 1, 2, 3, 4]
