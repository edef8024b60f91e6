# DeepSeek V4 Flash: compressed attention, its windows, and those of its compressors.
groups:
  - {kind: window, block_size: 64, window_tokens: 128}
  - {kind: window, block_size: 64, window_tokens: 128}
  - {kind: full, block_size: 256}
  - {kind: window, block_size: 4, window_tokens: 8}
  - {kind: window, block_size: 8, window_tokens: 128}
