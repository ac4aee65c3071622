"""GGUF files, presented as the checkpoints that llama.cpp's converter made them from."""
