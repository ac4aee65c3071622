"""Well-behaved clients among unruly ones, against a server of the soak's own on loopback."""
