"""The learners, and their training."""
