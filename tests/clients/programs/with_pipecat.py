"""A conversation through a pipecat pipeline. Usage: URL MODEL TURNS, as in test_voice.py"""

import asyncio
import json
import sys

from pipecat.frames.frames import (
    EndFrame,
    InterruptionFrame,
    LLMContextFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    MetricsFrame,
)
from pipecat.metrics.metrics import LLMUsageMetricsData
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.frame_processor import FrameDirection
from pipecat.services.openai.responses.llm import OpenAIResponsesLLMService
from pipecat.tests.utils import QueuedFrameProcessor
from pipecat.workers.runner import WorkerRunner


async def take_turn(worker, frames, context, question, heard_deltas):
    context.add_message({"role": "user", "content": question})
    await worker.queue_frame(LLMContextFrame(context))
    while not isinstance(await frames.get(), LLMFullResponseStartFrame):
        pass
    deltas, usage = [], None
    while not isinstance(frame := await frames.get(), LLMFullResponseEndFrame):
        if isinstance(frame, LLMTextFrame):
            deltas.append(frame.text)
        elif isinstance(frame, MetricsFrame) and isinstance(frame.data[0], LLMUsageMetricsData):
            tokens = frame.data[0].value
            usage = [tokens.prompt_tokens, tokens.cache_read_input_tokens]
        if len(deltas) == heard_deltas:
            await worker.queue_frame(InterruptionFrame())
            while not isinstance(await frames.get(), InterruptionFrame):
                pass
            break
    context.add_message({"role": "assistant", "content": "".join(deltas)})
    return {"text": "".join(deltas), "usage": usage}


async def main(url, model, turns):
    llm = OpenAIResponsesLLMService(
        api_key="unused",
        ws_url=url.replace("http://", "ws://") + "/v1/responses",
        base_url=f"{url}/v1",
        settings=OpenAIResponsesLLMService.Settings(model=model, temperature=0),
    )
    frames, errors = asyncio.Queue(), []
    listener = QueuedFrameProcessor(queue=frames, queue_direction=FrameDirection.DOWNSTREAM)
    worker = PipelineWorker(
        Pipeline([llm, listener]),
        params=PipelineParams(enable_metrics=True, enable_usage_metrics=True),
        enable_rtvi=False,
    )
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame.error))

    async def talk():
        context = LLMContext()
        replies = [await take_turn(worker, frames, context, *turn) for turn in json.loads(turns)]
        await worker.queue_frame(EndFrame())
        return replies

    runner = WorkerRunner()
    await runner.add_workers(worker)
    _, replies = await asyncio.gather(runner.run(), talk())
    if errors:
        sys.exit("\n".join(errors))
    print(json.dumps(replies))


asyncio.run(main(*sys.argv[1:]))
