# Nemotron 3 Nano: four groups of Mamba states beside one with full attention.
groups:
  - {kind: state, block_size: 2112, checkpoints: true}
  - {kind: state, block_size: 2112, checkpoints: true}
  - {kind: state, block_size: 2112, checkpoints: true}
  - {kind: state, block_size: 2112, checkpoints: true}
  - {kind: full, block_size: 2112}
