# Kimi K3, with a tensor parallel size of 8: KDA states beside latent attention.
groups:
  - {kind: state, block_size: 768, checkpoints: true}
  - {kind: state, block_size: 768, checkpoints: true}
  - {kind: state, block_size: 768, checkpoints: true}
  - {kind: full, block_size: 768}
