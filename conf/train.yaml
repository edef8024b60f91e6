defaults:
  - train_schema
  - agent: ppo
  - workload: random
  - cache: full
  - timing: paced
  - engine: sim
  - _self_

steps: 30000
