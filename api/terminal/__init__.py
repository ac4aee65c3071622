"""`headrace chat`: a client for the terminal."""
