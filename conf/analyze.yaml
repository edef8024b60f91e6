defaults:
  - schema
  - cache: full
  - timing: paced
  - _self_
