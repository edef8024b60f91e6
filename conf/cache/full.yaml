# Full attention in every layer, so one group of blocks.
tokens: 524288
