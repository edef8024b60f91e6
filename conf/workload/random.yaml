# For training: each trace draws its own mixes, services, lengths, gaps and rate.
name: random
mixes: []
jitter: 0.25
intact_share: 0.3
drift:
  share: 0.4
  min_seconds: 600
  max_seconds: 2400
# Coarse blocks are quicker to simulate, and the features hardly depend on the size.
block_size: 128
