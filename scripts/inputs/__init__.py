"""Turns the options of `serve`, `doctor` and `warm` into a vLLM command."""
