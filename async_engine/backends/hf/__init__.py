"""Architectures that our decoder lacks: transformers' own code, on our paged cache."""
