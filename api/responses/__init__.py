"""The Responses API, over HTTP and the websocket."""
