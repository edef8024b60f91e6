defaults:
  - schema
  - workload: paper20
  - cache: null
  - _self_

workload:
  mixes: [30-30-40]
