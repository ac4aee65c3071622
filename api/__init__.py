"""The command line and the HTTP and websocket server."""
