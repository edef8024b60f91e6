"""Eviction and admission for an LLM server's prefix cache, chosen from its live traffic.

The public names are those in `__all__`, here and in `wakman.admission`, `wakman.api`,
`wakman.envs`, `wakman.policies`, `wakman.selection`, `wakman.traffic` and `wakman.vllm`. Everything
else is private.
"""

from wakman.errors import WakmanError

__all__ = ["WakmanError", "__version__"]
__version__ = "0.1.0"
