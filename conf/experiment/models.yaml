# @package _global_
# The 20 mixes on each family's own layout, at a pool where stock hits about 40% on most.
block_size: 64
agents: [lru, arc, return_time, auto]
seeds: [0, 1, 2]
cache:
  tokens: 294912

hydra:
  sweeper:
    params:
      cache: qwen3.5,nemotron3,kimi-k3,gemma4,gpt-oss,deepseek-v4,llama4
