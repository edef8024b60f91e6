defaults:
  - schema
