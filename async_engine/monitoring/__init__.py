"""Watching the pipeline: where its time goes, and whether it is stuck."""
