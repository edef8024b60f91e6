"""Learners, their training, and the comparison of agents."""
