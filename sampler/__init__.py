"""From logits to tokens: parameters, per-request state and the sampling kernels."""
