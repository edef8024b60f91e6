# Four hours that move to another of the 20 mixes every 20 to 40 minutes, at once or gradually.
name: drift
seconds: 14400
drift:
  share: 1.0
  min_seconds: 1200
  max_seconds: 2400
  gradual_share: 0.5
