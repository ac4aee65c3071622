"""The sampler's Triton kernels. They follow the rules of `reference.py`."""
