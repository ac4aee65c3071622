"""The GPU benchmark. Each figure stands beside its comparison from the same run."""
