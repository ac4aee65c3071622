"""In and out: a request is checked and queued, and its output waits for its reader."""
