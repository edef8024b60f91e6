"""A model's KV cache and the estimated cost of its steps, worked out from its config."""
