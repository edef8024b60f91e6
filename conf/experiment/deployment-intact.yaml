# @package _global_
# The same gain where replies return as they were generated.
replies: intact
agents: [lru, arc, return_time, auto, ppo]
seeds: [0, 1, 2, 3, 4]
