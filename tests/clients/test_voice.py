import json
import re
from pathlib import Path

import pytest
from openai import OpenAI

from tests.support import SMOLLM
from tests.support.server import run_server

# What the user says, and after how many deltas of the reply they interrupt.
TURNS = [
    ("My name is Ada. What is the capital of France?", None),
    ("What is the capital of Spain?", None),
    ("Tell me a long story about a lighthouse keeper.", 5),
    ("Stop. What is the capital of Italy?", None),
]


def converse(run, framework, server):
    program = Path(__file__).with_name("programs") / f"with_{framework}.py"
    return json.loads(run(framework, "python", program, server.url, SMOLLM, json.dumps(TURNS)))


@pytest.mark.parametrize("framework", ["livekit", "pipecat"])
def test_a_conversation_goes_on_after_an_interruption(run, server, framework):
    replies = converse(run, framework, server)

    # Each turn must be what the whole history, as the user heard it, gives with no chaining.
    messages, earlier_prompt_tokens = [], 0
    with OpenAI(base_url=server.base_url, api_key="unused") as client:
        for (question, heard_deltas), reply in zip(TURNS, replies, strict=True):
            messages.append({"role": "user", "content": question})
            expected = client.chat.completions.create(
                model=SMOLLM, messages=messages, temperature=0, max_completion_tokens=200
            )
            text = expected.choices[0].message.content
            if heard_deltas:
                assert reply["usage"] is None
                assert 0 < len(reply["text"]) < len(text)
                assert text.startswith(reply["text"])
            else:
                prompt_tokens, cached_tokens = reply["usage"]
                assert (reply["text"], prompt_tokens) == (text, expected.usage.prompt_tokens)
                assert cached_tokens >= earlier_prompt_tokens // 16 * 16
            earlier_prompt_tokens = expected.usage.prompt_tokens
            messages.append({"role": "assistant", "content": reply["text"]})
    assert "Rome" in replies[-1]["text"]


def test_supersede_ends_the_reply_that_pipecat_abandons(run, tmp_path):
    with run_server(tmp_path, SMOLLM, "--supersede", "socket") as server:
        server.wait_ready()
        replies = converse(run, "pipecat", server)
        server.wait_for_log(r"(?s)(request ended.*){4}")

    # Prompts grow with each turn, so the long story ended before the short answer after it.
    lengths = [int(length) for length in re.findall(r'"prompt_tokens": (\d+)', server.log)]
    assert len(lengths) >= len(TURNS)
    assert lengths == sorted(lengths)
    assert "Rome" in replies[-1]["text"]
