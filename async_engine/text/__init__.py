"""Text in and out: tokenizing, chat templates, detokenizing and stop strings."""
