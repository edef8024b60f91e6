# gpt-oss-120b: every other layer has a short window.
groups:
  - {kind: window, block_size: 64, window_tokens: 128}
  - {kind: full, block_size: 64}
