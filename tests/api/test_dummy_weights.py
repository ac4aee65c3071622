"""`--load-format dummy`: random weights and no tokenizer, from a config.json alone."""

import shutil

import openai
import pytest

from tests.support.server import deltas_of, read_until, run_server

PROMPT = [1, 300, 301]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def sdk(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("config-only")
    shutil.copy(tiny_llama / "config.json", folder)
    with run_server(folder, folder, "--load-format", "dummy") as server:
        server.wait_ready()
        with openai.OpenAI(base_url=server.base_url, api_key="unused", max_retries=0) as sdk:
            yield sdk


def test_token_ids_are_answered_with_token_ids_on_both_routes(sdk):
    [choice] = sdk.completions.create(
        model=None, prompt=PROMPT, max_tokens=5, echo=True, logprobs=1, extra_body=GREEDY
    ).choices
    with sdk.responses.connect() as socket:
        socket.send(GREEDY | {"type": "response.create", "prompt": PROMPT, "max_output_tokens": 5})
        deltas = deltas_of(read_until(socket))

    assert (choice.text, len(choice.token_ids)) == ("", 5)
    assert choice.logprobs.tokens == [f"token_id:{token}" for token in PROMPT + choice.token_ids]
    assert [token for event in deltas for token in event.token_ids] == choice.token_ids


@pytest.mark.parametrize(
    ("param", "fields"), [("prompt", {"prompt": "Hi"}), ("stop", {"prompt": PROMPT, "stop": "x"})]
)
def test_a_completion_that_needs_text_is_refused_by_name(sdk, param, fields):
    with pytest.raises(openai.BadRequestError, match="tokenizer") as refusal:
        sdk.completions.create(model=None, **fields)
    assert refusal.value.param == param


@pytest.mark.parametrize("param", ["input", "prompt"])
def test_a_response_that_needs_text_is_refused_by_name(sdk, param):
    with sdk.responses.connect() as socket:
        socket.send({"type": "response.create", param: "Hi"})
        [refusal] = read_until(socket)

    assert (refusal.status, refusal.error.param) == (400, param)
    assert "tokenizer" in refusal.error.message


def test_chat_and_the_tokenizer_routes_say_that_there_is_no_tokenizer(sdk):
    with pytest.raises(openai.BadRequestError, match="no tokenizer"):
        sdk.chat.completions.create(model=None, messages=[{"role": "user", "content": "Hi"}])
    with pytest.raises(openai.NotFoundError, match="without a tokenizer"):
        sdk.get(str(sdk.base_url.join("/tokenizer_info")), cast_to=object)
