"""The CUDA back end: cuBLAS, Triton kernels, and graphs for decoding."""
