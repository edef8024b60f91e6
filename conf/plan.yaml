defaults:
  - schema
  - cache: null
  - timing: batched
