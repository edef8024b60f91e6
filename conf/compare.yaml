defaults:
  - compare_schema
  - workload: paper20
  - cache: full
  - timing: paced
  - engine: sim
  - _self_

agents: [lru, s3fifo, s3fifo_drain, arc, return_time, wakman, auto, linucb, ppo]
