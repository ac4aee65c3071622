"""The benchmarks behind every CPU figure in the docs."""
