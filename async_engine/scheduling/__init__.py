"""Who runs in each step, and what each sequence gains from it. Nothing here knows torch."""
