"""Eviction policies, one to a file, and all that a user needs in order to write another.

A policy subclasses `Policy` or `CompiledPolicy`, and `register_policy` gives it a name. An `Arm` is
a policy with its parameters, as a selector chooses it.
"""

from wakman.cache.heap import Heap
from wakman.cache.policy import CompiledPolicy, Policy, Request
from wakman.cache.queues import Queues
from wakman.cache.table import BlockTable
from wakman.policies.registry import Arm, register_policy

__all__ = [
    "Arm",
    "BlockTable",
    "CompiledPolicy",
    "Heap",
    "Policy",
    "Queues",
    "Request",
    "register_policy",
]
