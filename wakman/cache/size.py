"""A pool's size, from tokens to blocks."""

from wakman.errors import WakmanError

DEFAULT_CACHE_TOKENS = 524_288
_MOST_BLOCKS = 50_000_000  # Content ids are 32-bit, and a pool this large takes over 10 GB.


def pool_blocks(cache_tokens: int, block_size: int) -> int:
    """Tokens that do not make a whole block are left unused."""
    if not block_size <= cache_tokens <= _MOST_BLOCKS * block_size:
        raise WakmanError(
            f"cache.tokens must be from {block_size} (one block) to "
            f"{_MOST_BLOCKS * block_size:,}, not {cache_tokens}"
        )
    return int(cache_tokens // block_size)
