defaults:
  - reporting_schema
  - wandb: disabled
  - _self_
