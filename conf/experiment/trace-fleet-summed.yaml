# @package _global_
# The pools of trace-fleet, added together.
trace: traces/mooncake/conversation.jsonl
cache:
  tokens: 4096000
agents: [lru, arc, auto]
