"""Text in and out: tokenizing, detokenizing and stop strings."""
