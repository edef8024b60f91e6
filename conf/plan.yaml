defaults:
  - schema
  - cache: full
  - timing: batched
  - _self_
