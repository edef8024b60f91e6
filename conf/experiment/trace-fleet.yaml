# @package _global_
# The conversation trace on eight replicas, behind each router.
trace: traces/mooncake/conversation.jsonl
cache:
  tokens: 512000
fleet:
  replicas: 8
agents: [lru, arc, auto]

hydra:
  sweeper:
    params:
      fleet.router: round_robin,sticky,cache_aware,cache_aware_fixed_ties
