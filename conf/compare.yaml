# A group that is null keeps the defaults of schema.py.
defaults:
  - schema
  - cache: null
  - timing: null
  - engine: null
  - arms: null
  - workload: paper20  # A workload comes after the groups that it may override.
  - wandb: null
  - _self_
  - optional experiment: null
  - override hydra/launcher: joblib
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  output_subdir: null
