"""A model as data: its files, the description of its layers, and the one decoder over that."""
