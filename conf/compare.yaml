defaults:
  - schema
  - workload: paper20
  - cache: full
  - timing: paced
  - engine: sim
  - arms: all
  - wandb: disabled
  - _self_
  - optional experiment: null
  - override hydra/launcher: joblib

agents: [lru, s3fifo, s3fifo_drain, arc, return_time, wakman, auto, linucb, ppo]
