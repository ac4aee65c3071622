"""The dense decoder: its config, its weights and its forward pass."""
