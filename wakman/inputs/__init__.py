"""Turns a verb's settings into what it works on: traffic, a pool, or the public traces."""
