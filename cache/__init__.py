"""KV blocks and snapshots of recurrent state: who holds them, prefix reuse and eviction."""
