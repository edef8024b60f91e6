# @package _global_
# What an operator gains on the 20 mixes, beside every known policy.
agents: [lru, s3fifo, s3fifo_drain, arc, lfu, sieve, lirs, slru, return_time, auto, ppo]
seeds: [0, 1, 2, 3, 4]
