# @package _global_
# What a longer hold buys.
defaults:
  - _sessions

hydra:
  sweeper:
    params:
      load.users: 16,24,32
      max_hold: 60,150,300,600,900,auto
