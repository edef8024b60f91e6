defaults:
  - schema
  - agent: ppo
  - workload: random
  - cache: full
  - timing: paced
  - engine: sim
  - arms: all
  - wandb: disabled
  - _self_
  - optional experiment: null
  - override hydra/launcher: joblib

steps: 30000
