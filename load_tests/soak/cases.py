"""The requests of well-behaved clients: every route with every kind of sampling."""

import itertools
import random
from dataclasses import dataclass

import aiohttp
import msgspec

from headrace.load_tests.soak.replies import BadReply, Json, Reply

PATHS = {"text": "/v1/completions", "chat": "/v1/chat/completions", "response": "/v1/responses"}
_WORDS = "the river turns a mill wheel under an old stone bridge 水车 été 🦦"
_SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "deep": {"type": "boolean"}},
    "required": ["name", "deep"],
    "additionalProperties": False,
}
SAMPLINGS: dict[str, Json] = {
    "greedy": {"temperature": 0, "stop": ["\n\n"]},
    "seeded": {"temperature": 0.9, "top_p": 0.9, "top_k": 40, "seed": 1},
    "schema": {"temperature": 0.7, "seed": 2, "structured_outputs": {"json": _SCHEMA}},
    "penalties": {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    "logprobs": {"temperature": 1, "seed": 3, "min_tokens": 4},
}
_LOGPROBS: dict[str, Json] = {
    "text": {"logprobs": 3},
    "chat": {"logprobs": True, "top_logprobs": 3},
    "response": {"top_logprobs": 3},
}


@dataclass(frozen=True, slots=True)
class Case:
    route: str
    transport: str
    sampling: str
    texts: tuple[str, ...]
    """One for each turn of a chain."""
    max_tokens: int

    def __str__(self) -> str:
        return f"{self.sampling} {self.route} over {self.transport}"

    def body(self, turn: int = 0, max_tokens: int | None = None) -> Json:
        text, limit = self.texts[turn], max_tokens or self.max_tokens
        bodies: dict[str, Json] = {
            "text": {"prompt": text, "max_tokens": limit},
            "chat": {"messages": [{"role": "user", "content": text}], "max_tokens": limit},
            "response": {"input": text, "max_output_tokens": limit},
        }
        body = bodies[self.route] | SAMPLINGS[self.sampling] | {"return_token_ids": True}
        if self.sampling == "logprobs":
            body |= _LOGPROBS[self.route]
        if self.transport == "websocket":
            body["type"] = "response.create"
        elif self.transport == "sse":
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body


def all_cases() -> list[Case]:
    rng, words = random.Random(0), _WORDS.split()
    ways = [*itertools.product(PATHS, ("plain", "sse")), ("response", "websocket")]
    cases = []
    for (route, transport), sampling in itertools.product(ways, SAMPLINGS):
        turns = {"text": 1, "chat": 1, "response": 3 if transport == "websocket" else 2}[route]
        texts = [" ".join(rng.choices(words, k=rng.randint(2, 30))) for _ in range(turns)]
        cases.append(Case(route, transport, sampling, tuple(texts), rng.randint(6, 32)))
    return cases


async def ask(http: aiohttp.ClientSession, case: Case, cache_salt: str) -> list[Reply]:
    replies: list[Reply] = []

    def next_body() -> Json:
        parent = {"previous_response_id": replies[-1].id} if replies else {}
        return case.body(len(replies)) | parent | {"cache_salt": cache_salt}

    if case.transport != "websocket":
        for _ in case.texts:
            replies.append(await _post(http, case, next_body()))
        return replies
    async with http.ws_connect(PATHS["response"]) as socket:
        for _ in case.texts:
            await socket.send_json(next_body())
            replies.append(Reply())
            await replies[-1].read_events(socket.receive_str)
    return replies


async def _post(http: aiohttp.ClientSession, case: Case, body: Json) -> Reply:
    async with http.post(PATHS[case.route], json=body) as answer:
        data = await answer.read()
    if answer.status != 200:
        raise BadReply(f"status {answer.status}: {data[:300]!r}")
    reply = Reply()
    if case.transport == "plain":
        whole = msgspec.json.decode(data)
        reply.id = whole["id"]
        (reply.add_response if case.route == "response" else reply.add_completion)(whole)
    else:
        add = reply.add_event if case.route == "response" else reply.add_completion
        for line in data.split(b"\n"):
            if line.startswith(b"data: {"):
                add(msgspec.json.decode(line.removeprefix(b"data: ")))
    if not (reply.ending and reply.tokens):
        raise BadReply("the reply has no end")
    return reply
