# Llama 4 Scout: three layers in four attend within chunks.
groups:
  - {kind: chunked, block_size: 64, window_tokens: 8192}
  - {kind: chunked, block_size: 64, window_tokens: 8192}
  - {kind: chunked, block_size: 64, window_tokens: 8192}
  - {kind: full, block_size: 64}
