"""Fits the costs of a step to measured latencies. docs/costs.md describes the method."""
