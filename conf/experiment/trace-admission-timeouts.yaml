# @package _global_
# Clients that hang up after a minute, and try twice more.
defaults:
  - _sessions

load:
  timeout: 60

hydra:
  sweeper:
    params:
      load.users: 16,24
      max_hold: 45,165,auto
