"""The GPU benchmark. Each figure stands beside its yardstick from the same run."""
