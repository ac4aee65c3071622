"""A GGUF file from the command and from the library."""

import json

import pytest

from headrace import AsyncEngine, LoadError, SamplingParams
from tests.support.gguf_files import Type, converted, write_gguf
from tests.support.models import random_model, save_model
from tests.support.server import run_server

CHAT = [{"role": "user", "content": "hello world"}]


def test_the_server_names_a_file_briefly_and_logs_what_it_widens(tmp_path):
    model = converted(save_model(tmp_path, random_model(intermediate_size=256)))
    path = tmp_path / "tiny-Q8_0.gguf"
    write_gguf(path, *model, lambda name: Type.TQ2_0 if "down" in name else Type.Q8_0)

    with run_server(tmp_path, str(path), "--device", "reference", "--threads", "1") as server:
        server.wait_ready()
        models = json.loads(server.request("/v1/models")[2])["data"]
        body = {"model": "tiny-Q8_0", "messages": CHAT, "max_tokens": 5, "ignore_eos": True}
        status, _, reply = server.request("/v1/chat/completions", body)

    assert [each["id"] for each in models] == ["tiny-Q8_0"]
    assert (status, json.loads(reply)["usage"]["completion_tokens"]) == (200, 5)
    [warning] = [json.loads(line) for line in server.log.splitlines() if "widened" in line]
    assert warning["level"] == "warning"


async def reply_of(model, **options):
    async with AsyncEngine(model, threads=1, **options) as engine:
        result = await engine.generate(CHAT, SamplingParams(temperature=0, max_tokens=12))
    return result.prompt_token_ids, result.token_ids, result.text


@pytest.mark.anyio
async def test_a_bfloat16_file_gives_the_tokens_of_its_folder(tmp_path, tiny_llama):
    path = write_gguf(tmp_path / "sha256-0", *converted(tiny_llama), lambda _: Type.BF16)
    assert await reply_of(path) == await reply_of(tiny_llama)


@pytest.mark.anyio
async def test_the_option_replaces_a_tokenizer_that_is_refused(tmp_path, tiny_llama):
    metadata, tensors = converted(tiny_llama)
    path = write_gguf(tmp_path / "tiny.gguf", metadata | {"tokenizer.ggml.model": "novel"}, tensors)

    with pytest.raises(LoadError, match="give --tokenizer"):
        await reply_of(path)
    assert await reply_of(path, tokenizer=str(tiny_llama)) == await reply_of(tiny_llama)


@pytest.mark.anyio
async def test_random_weights_bring_no_warning_about_those_of_the_file(tmp_path, caplog):
    model = converted(save_model(tmp_path, random_model(intermediate_size=256)))
    path = write_gguf(tmp_path / "tiny.gguf", *model, lambda _: Type.TQ2_0)

    async with AsyncEngine(path, threads=1, load_format="dummy"):
        assert "widened" not in caplog.text
    async with AsyncEngine(path, threads=1):
        assert caplog.text.count("TQ2_0 are widened") == 1
