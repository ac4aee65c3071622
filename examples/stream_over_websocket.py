"""Stream a reply from `headrace serve` with the official SDK (`pip install 'openai[realtime]'`).

Usage: python stream_over_websocket.py [BASE_URL]
"""

import sys

from openai import OpenAI

base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=base_url, api_key="unused")

with client.responses.connect() as socket:
    socket.response.create(input="What is the capital of France?", temperature=0)
    for event in socket:
        if event.type == "response.output_text.delta":
            print(event.delta, end="", flush=True)
        elif event.type in ("response.completed", "response.incomplete"):
            print()
            break
        elif event.type == "response.failed":
            sys.exit(f"failed: {event.response.error}")
        elif event.type == "error":
            sys.exit(f"refused: {event.error.message}")
