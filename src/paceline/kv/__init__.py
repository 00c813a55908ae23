"""The paged KV cache: block keys, layer groups and the pool."""
