"""Comparisons of agents, with their scores, run folders and reports."""
