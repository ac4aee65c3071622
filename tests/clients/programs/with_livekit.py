"""A conversation through LiveKit's service. Usage: URL MODEL TURNS, as in test_voice.py"""

import asyncio
import json
import sys

from livekit.agents import APIConnectOptions, ChatContext
from livekit.agents.utils import http_context
from livekit.plugins import openai

NO_RETRIES = APIConnectOptions(max_retry=0, timeout=60)


async def take_turn(llm, context, question, heard_deltas):
    context.add_message(role="user", content=question)
    deltas, usage = [], None
    # On barge-in, a session leaves the stream just like this.
    async with llm.chat(chat_ctx=context.copy(), conn_options=NO_RETRIES) as stream:
        async for chunk in stream:
            if chunk.delta and chunk.delta.content:
                deltas.append(chunk.delta.content)
            if chunk.usage:
                usage = [chunk.usage.prompt_tokens, chunk.usage.prompt_cached_tokens]
            if len(deltas) == heard_deltas:
                break
    context.add_message(role="assistant", content="".join(deltas))
    return {"text": "".join(deltas), "usage": usage}


async def main(url, model, turns):
    base_url = url.replace("http://", "ws://") + "/v1/responses"
    async with (
        http_context.open(),
        openai.responses.LLM(
            model=model, api_key="unused", base_url=base_url, temperature=0
        ) as llm,
    ):
        context = ChatContext()
        print(json.dumps([await take_turn(llm, context, *turn) for turn in json.loads(turns)]))


asyncio.run(main(*sys.argv[1:]))
