"""A model of vLLM's paged KV cache: the block pool, its prefix index and its cache groups.

Start with `policy.py`, the interface of an eviction policy, and `table.py`, which a policy reads.
"""
