# Qwen3.5-27B: three groups of GDN states beside one with full attention.
groups:
  - {kind: state, block_size: 832, checkpoints: true}
  - {kind: state, block_size: 832, checkpoints: true}
  - {kind: state, block_size: 832, checkpoints: true}
  - {kind: full, block_size: 832}
