"""A chat page for trying the model in a browser."""
