out: runs/bench
overwrite: false
format: null
block_size: null
time_unit: null
chained: null
turns: null
start_gap: null
replies: null
replicas: null
trace: null
workload:
  name: small
  mixes:
  - 30-30-40
  seconds: 600.0
  rate: 0.2
  replies: rewritten
  intact_share: 0.0
  block_size: 16
  length_scale: 0.02
  service_seed: 27
  jitter: 0.0
  ablations: {}
  parameters: {}
  drift:
    share: 0.0
    min_seconds: 1200.0
    max_seconds: 2400.0
    gradual_share: 0.5
  single:
    system_prompt:
      median:
      - 8000
      - 2500
      - 1000
      - 300
      sigma:
      - 0.05
      - 0.2
      - 0.2
      - 0.25
      std: 0.0
      weights:
      - 10
      - 60
      - 20
      - 10
      low: 0.0
      high: .inf
    turns:
      median: 1
      sigma: 0.0
      std: 0.0
      weights: 1.0
      low: 0.0
      high: .inf
    gap:
      median: 0
      sigma: 0.0
      std: 0.0
      weights: 1.0
      low: 0.0
      high: .inf
    new_input:
      median: 2048
      sigma: 0.0
      std: 128
      weights: 1.0
      low: 0.0
      high: .inf
    output:
      median: 512
      sigma: 0.0
      std: 256
      weights: 1.0
      low: 0.0
      high: .inf
    services: 100
    service_offset: 5.0
    service_exponent: 1.3
    no_system_prompt_share: 0.15
  multi:
    system_prompt:
      median:
      - 1250
      - 500
      - 150
      sigma:
      - 0.2
      - 0.2
      - 0.25
      std: 0.0
      weights:
      - 20
      - 50
      - 30
      low: 0.0
      high: .inf
    turns:
      median: 3
      sigma: 0.6
      std: 0.0
      weights: 1.0
      low: 2.0
      high: .inf
    gap:
      median: 60
      sigma: 0.5
      std: 0.0
      weights: 1.0
      low: 0.0
      high: .inf
    new_input:
      median: 1024
      sigma: 0.0
      std: 128
      weights: 1.0
      low: 0.0
      high: .inf
    output:
      median: 768
      sigma: 0.0
      std: 64
      weights: 1.0
      low: 0.0
      high: .inf
    services: 0
    service_offset: 5.0
    service_exponent: 1.3
    no_system_prompt_share: 0.0
  agentic:
    system_prompt:
      median:
      - 1024
      - 2048
      sigma: 0.2
      std: 0.0
      weights: 1.0
      low: 0.0
      high: .inf
    turns:
      median: 7
      sigma: 1.7
      std: 0.0
      weights: 1.0
      low: 5.0
      high: 15.0
    gap:
      median: 6
      sigma: 2.5
      std: 0.0
      weights: 1.0
      low: 0.0
      high: 300.0
    new_input:
      median:
      - 600
      - 3000
      sigma:
      - 0.5
      - 0.2
      std: 0.0
      weights:
      - 85
      - 15
      low: 0.0
      high: .inf
    output:
      median: 126
      sigma: 1.4
      std: 0.0
      weights: 1.0
      low: 0.0
      high: .inf
    services: 0
    service_offset: 5.0
    service_exponent: 1.3
    no_system_prompt_share: 0.0
cache:
  tokens: 2048
  full_groups: 1
  window_groups: 0
  window_tokens: 1024
  dense: false
cases:
- lru
- env
selector: auto
repeats: 2
