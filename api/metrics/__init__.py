"""What `/metrics` reports, under the names of vLLM where the meaning is the same."""
