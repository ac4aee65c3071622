"""Several engines behind one server, on Ray Serve."""
