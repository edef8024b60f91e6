"""What the readers accept. docs/traces.md lists these."""

MOST_ROW_CHARACTERS = 128 * 2**20
"""Of a line, or of one JSON object, which can be a whole conversation."""
MOST_NESTING = 64
MOST_BRACKETS = 4_000_000
"""The objects and lists of one row, which take far more memory than their text."""
MOST_IDS = 4_000_000
"""Of one request."""
MOST_TOKENS = 10**8
"""Of one prompt or reply."""
MOST_REQUESTS = 20_000_000
MOST_BLOCKS = 500_000_000
"""Of all prompts and replies."""
MOST_SECONDS = 366 * 24 * 3600  # Selectors step through all of it, idle or not.

MOST_FILE_BYTES = 32 * 2**30
"""Once unpacked."""
MOST_EXPANSION = 250
"""Only a few bytes repeated without end pack this well."""
FREELY_UNPACKED_BYTES = 4 * 2**20
