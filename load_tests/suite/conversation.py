"""What the websocket does for live conversation: chaining, cancelling and schemas."""

import secrets
import time
from collections.abc import AsyncIterator, Mapping
from functools import partial
from random import Random

import anyio

from headrace.load_tests.exchange import BenchError, Exchange, UserTurn
from headrace.load_tests.generator import perform
from headrace.load_tests.prompts import Shape, made_up
from headrace.load_tests.suite.bench import (
    GREEDY,
    REQUEST_SECONDS,
    SAMPLED,
    Bench,
    TableRow,
    ask,
    random_ids,
    ratio_row,
    run_exactly,
    tokens_per_s,
    wait_for_frames,
)
from headrace.load_tests.targets.remote import remote
from headrace.load_tests.targets.target import Target
from headrace.load_tests.targets.websocket import WebsocketTarget, read_response

# With a chat template's own tokens, the last prompt comes to about 2,000.
TURNS, OPENING_TOKENS, USER_TOKENS, REPLY_TOKENS = 10, 1150, 32, 48
CANCELS = 10
SCHEMA_STREAMS, SCHEMA_TOKENS = 8, 96
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "member": {"type": "boolean"},
    },
    "required": ["name", "age", "member"],
    "additionalProperties": False,
}
# Too many items to finish, so that a reply is as long with the schema as without.
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 32}
_FORMAT = {"text": {"format": {"type": "json_schema", "name": "people", "schema": _SCHEMA}}}


async def conversation(bench: Bench) -> AsyncIterator[TableRow]:
    async with bench.new_server(traced=True) as server, remote(server.url, "websocket") as target:
        assert isinstance(target, WebsocketTarget)
        turns = [await _last_turn(bench, target) for _ in range(bench.repeats)]
        constrained, free = (partial(_rate, bench, target, form) for form in (_FORMAT, {}))
        await constrained()  # The first grammar also starts the process that tries them.
        figure = f"{SCHEMA_STREAMS} streams under a JSON schema"
        schema = await bench.compare(figure, "tokens/s", constrained, "unconstrained", free)
        cancels = [await _cancel(target) for _ in range(bench.size(CANCELS))]

    figure = f"first token of turn {TURNS}, {turns[0][0].prompt_tokens:,} tokens in, cold cache"
    pairs = [(_first_token_ms(cold), _first_token_ms(chained)) for cold, chained in turns]
    yield ratio_row(figure, "ms", "chained", pairs)
    steps = server.device_steps()
    begun = [sum(sent < step.started < quiet for step in steps) for sent, quiet in cancels]
    yield TableRow(
        "steps begun after a cancel is sent", f"{max(begun)}, the most of {len(begun)} tries"
    )
    yield schema


async def _last_turn(bench: Bench, target: Target) -> tuple[Exchange, Exchange]:
    """With a cold cache, and chained. Both go on from one parent, so their prompts are the same."""
    shape = Shape(
        prompt_tokens=bench.size(USER_TOKENS),
        output_tokens=bench.size(REPLY_TOKENS),
        shared_prefix=bench.size(OPENING_TOKENS),
        turns=TURNS,
        fields=GREEDY,
    )
    *opening, last = next(made_up(shape, Random()))
    earlier: list[Exchange] = []
    for turn in opening:
        earlier.append(await ask(target, turn, tuple(earlier)))
    chained = await ask(target, last, earlier)
    salted = UserTurn(last.prompt, last.max_tokens, GREEDY | {"cache_salt": secrets.token_hex(8)})
    cold = await ask(target, salted, earlier)
    if cold.cached_tokens or cold.prompt_tokens != chained.prompt_tokens:
        raise BenchError("the cold turn was not the same prompt with nothing cached")
    return cold, chained


def _first_token_ms(exchange: Exchange) -> float:
    return 1e3 * (exchange.frame_times[0] - exchange.planned)


async def _rate(bench: Bench, target: Target, form: Mapping[str, object]) -> float:
    shape = Shape(
        prompt_tokens=16, output_tokens=bench.size(SCHEMA_TOKENS), fields={**SAMPLED, **form}
    )
    conversations = made_up(shape, Random())
    return tokens_per_s(await run_exactly(target, conversations, SCHEMA_STREAMS, SCHEMA_STREAMS))


async def _cancel(target: WebsocketTarget) -> tuple[float, float]:
    """When the cancel was sent, and the end of a pause in which any further step would show."""
    exchange = Exchange(next(random_ids(16, 512))[0], time.monotonic())
    async with await target.connect() as socket, anyio.create_task_group() as tasks:
        await target.create(socket, exchange)
        tasks.start_soon(perform, partial(read_response, socket), exchange, REQUEST_SECONDS)
        await wait_for_frames([exchange], 8)
        sent = time.monotonic()
        await socket.send_json({"type": "response.cancel", "response_id": exchange.response_id})
        # The socket stays open, since closing it would stop the response too.
        await anyio.sleep(10 * max(exchange.gaps, default=0.0))
        quiet = time.monotonic()
    if exchange.error:
        raise BenchError(f"the response to cancel failed: {exchange.error}")
    return sent, quiet
