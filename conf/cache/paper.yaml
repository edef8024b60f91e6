# The paper's model: one group with full attention and five with a sliding window share the pool.
window_groups: 5
window_tokens: 1024
dense: true
# The paper does not give its pool's size. At this one, LRU comes nearest to its LRU column.
tokens: 540000
