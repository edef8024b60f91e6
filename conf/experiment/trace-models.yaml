# @package _global_
# Admission on each family's own layout, with real conversations and the reference costs.
defaults:
  - _sessions

agents: [lru, lru+aimd, auto]
cache:
  tokens: 393216
load:
  users: 20

hydra:
  sweeper:
    params:
      cache: qwen3.5,nemotron3,kimi-k3,gemma4,gpt-oss,deepseek-v4,llama4
