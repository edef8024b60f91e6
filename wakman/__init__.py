"""Choose an LLM server's prefix-cache eviction policy from its live traffic.

The public names are those in `__all__`, here and in `wakman.api`, `wakman.envs`, `wakman.policies`,
`wakman.selection`, `wakman.traffic` and `wakman.vllm`. Everything else is private.
"""

from wakman.errors import WakmanError

__all__ = ["WakmanError", "__version__"]
__version__ = "0.1.0"
