defaults:
  - schema
  - wandb: null
