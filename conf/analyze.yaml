defaults:
  - analyze_schema
  - cache: full
  - timing: paced
  - _self_
