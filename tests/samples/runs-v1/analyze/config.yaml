out: runs/analyze
overwrite: false
format: null
block_size: null
time_unit: null
chained: null
turns: null
start_gap: null
replies: null
replicas: null
trace: tests/samples/recording-v1.rec
cache:
  tokens: 4096
  full_groups: 1
  window_groups: 0
  window_tokens: 1024
  dense: false
  gib: null
  dtype: null
model: null
prefill_rate: null
timing:
  name: paced
  prefill_seconds: 0.2
  seconds_per_token: 0.02
exact: false
workers: null
