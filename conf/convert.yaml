defaults:
  - convert_schema
