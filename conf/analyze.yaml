defaults:
  - schema
  - cache: null
  - timing: null
