# Gemma 4 26B: its full layers have fewer heads, and so larger blocks.
groups:
  - {kind: window, block_size: 64, window_tokens: 1024}
  - {kind: window, block_size: 64, window_tokens: 1024}
  - {kind: window, block_size: 64, window_tokens: 1024}
  - {kind: window, block_size: 64, window_tokens: 1024}
  - {kind: window, block_size: 64, window_tokens: 1024}
  - {kind: full, block_size: 128}
