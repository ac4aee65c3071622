"""KV blocks: who holds them, prefix reuse and eviction."""
