"""The Responses API. Only `websocket` and `lanes` know how its events travel."""
