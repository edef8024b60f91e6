defaults:
  - schema
  - wandb: disabled
  - _self_
