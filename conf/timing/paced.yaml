# Requests overlap, and each holds its blocks for this long.
name: paced
prefill_seconds: 0.2
seconds_per_token: 0.02
