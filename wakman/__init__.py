"""Choose an LLM server's prefix-cache eviction policy from its live traffic."""

__version__ = "0.1.0"
