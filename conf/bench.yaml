defaults:
  - schema
  - workload: paper20
  - cache: full
  - _self_

workload:
  mixes: [30-30-40]
