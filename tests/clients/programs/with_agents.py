"""A tool round trip through openai-agents. Usage: URL MODEL TRANSPORT"""

import asyncio
import json
import sys
from typing import Literal

from agents import (
    Agent,
    ModelSettings,
    OpenAIProvider,
    RunConfig,
    Runner,
    function_tool,
    set_tracing_disabled,
)

asked = []


@function_tool
def get_temperature(city: Literal["Paris", "Rome"]) -> str:
    """Today's temperature in a city."""
    asked.append(city)
    return f"It is 37 degrees in {city}."


async def main(url, model, transport):
    set_tracing_disabled(True)
    provider = OpenAIProvider(
        base_url=f"{url}/v1",
        api_key="unused",
        use_responses=transport != "chat",
        use_responses_websocket=transport == "websocket",
    )
    # So small a model calls a tool only when it must. The runner lifts that after the call.
    settings = ModelSettings(
        temperature=0, tool_choice="required", parallel_tool_calls=False, max_tokens=300
    )
    agent = Agent(name="Forecaster", model=model, tools=[get_temperature], model_settings=settings)
    result = Runner.run_streamed(
        agent, "What is the temperature in Paris?", run_config=RunConfig(model_provider=provider)
    )
    items = [event.name async for event in result.stream_events() if hasattr(event, "item")]
    await provider.aclose()
    print(json.dumps({"asked": asked, "items": items, "answer": result.final_output}))


asyncio.run(main(*sys.argv[1:]))
