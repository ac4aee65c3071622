"""Model folders as publishers ship them and as editors save them, from the files to a reply."""

import codecs
import json
import re
import shutil

import pytest

from headrace import AsyncEngine, Chat, InvalidRequest, LoadError, SamplingParams
from tests.support.chats import object_of, tool, user
from tests.support.models import random_model, save_model
from tests.support.tokenizers import INSTRUCT_TEMPLATE, save_tokenizer, sentencepiece_backend

pytestmark = pytest.mark.anyio

GREEDY = SamplingParams(temperature=0, max_tokens=6)


# The masks' words hold 32 tokens. The surplus begins inside one, or starts the next.
@pytest.fixture(scope="module", params=[("cpu", 370), ("reference", 384)], ids=str)
async def short_of_logits(request, tmp_path_factory):
    """Its tokenizer has more ids than it has logits."""
    device, logits = request.param
    folder, backend = tmp_path_factory.mktemp("short"), sentencepiece_backend()
    backend.add_tokens([f"filler{number}" for number in range(backend.get_vocab_size(), logits)])
    backend.add_special_tokens(["<image>", "<tool_call>"])
    backend.add_tokens(["surplus", *(f"unused{number}" for number in range(40))])
    random_model(vocab_size=logits).save_pretrained(folder)
    async with AsyncEngine(save_tokenizer(folder, backend), device=device) as engine:
        yield engine


async def test_grammars_and_calls_are_spelled_in_tokens_that_have_logits(short_of_logits):
    choice = SamplingParams(choice=["surplus world"], seed=0, n=4)
    result = await short_of_logits.generate("hello", choice)
    assert {each.text for each in result.choices} == {"surplus world"}

    tools = [tool("f", object_of(a={"const": 1}))]
    chat = Chat([user("hello")], tools=tools, tool_choice="required")
    [(name, arguments)] = (await short_of_logits.generate(chat, SamplingParams(seed=0))).tool_calls
    assert (name, json.loads(arguments)) == ("f", {"a": 1})


async def test_token_without_a_logit_is_no_way_to_reach_min_tokens(tmp_path):
    backend = sentencepiece_backend(words=["▁a"])
    logits = backend.get_vocab_size()
    backend.add_tokens(["é"])
    # With its first byte gone, only the surplus token could write that letter.
    content = json.loads(backend.to_str())
    content["model"]["vocab"]["<gone>"] = content["model"]["vocab"].pop("<0xC3>")
    random_model(vocab_size=logits).save_pretrained(tmp_path)
    save_tokenizer(tmp_path, backend.from_str(json.dumps(content)))
    async with AsyncEngine(tmp_path) as engine:
        result = await engine.generate("a", SamplingParams(regex="xé?", min_tokens=5))
    assert (result.text, result.finish_reason) == ("x", "stop")


@pytest.mark.parametrize(
    ("prompt", "param", "token"),
    [("a <image>", "prompt", "<image>"), ([user("surplus")], "messages", "surplus")],
)
async def test_text_of_a_token_without_a_logit_is_refused_by_name(
    short_of_logits, prompt, param, token
):
    with pytest.raises(InvalidRequest, match=f"{param} holds the token '{token}'") as refusal:
        await short_of_logits.generate(prompt, GREEDY)
    assert refusal.value.param == param


async def test_id_without_a_logit_is_refused_in_every_field(short_of_logits):
    surplus = short_of_logits.tokenizer.added_ids["<image>"]
    for param, prompt, fields in [
        ("prompt", [1, surplus], {}),
        ("logit_bias", [1], {"logit_bias": {surplus: 1}}),
        ("stop_token_ids", [1], {"stop_token_ids": [surplus]}),
    ]:
        with pytest.raises(InvalidRequest, match=str(surplus)) as refusal:
            await short_of_logits.generate(prompt, SamplingParams(**fields))
        assert refusal.value.param == param


async def reply_of(folder, **options):
    async with AsyncEngine(folder, **options) as engine:
        result = await engine.generate([user("hello")], GREEDY)
    return result.prompt_token_ids, result.token_ids, result.text


@pytest.mark.parametrize("family", ["llama", "gpt2"], ids=["our decoder", "transformers"])
async def test_files_with_a_byte_order_mark_are_as_the_clean_ones(tmp_path, family):
    save_model(tmp_path, random_model(family), max_shard_size="200KB")
    (tmp_path / "chat_template.jinja").write_text(INSTRUCT_TEMPLATE)
    (tmp_path / "special_tokens_map.json").write_text('{"unk_token": "<unk>"}')
    (tmp_path / "added_tokens.json").write_text("{}")
    expected = await reply_of(tmp_path)

    marked = {
        path: codecs.BOM_UTF8 + path.read_bytes()
        for path in tmp_path.iterdir()
        if path.suffix != ".safetensors"
    }
    for path, content in marked.items():
        path.write_bytes(content)
    assert tmp_path / "model.safetensors.index.json" in marked
    assert await reply_of(tmp_path) == expected
    assert {path: path.read_bytes() for path in marked} == marked


@pytest.fixture
def bare(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))


async def test_folder_without_a_tokenizer_names_the_flag_that_gives_it_one(bare, tiny_llama):
    with pytest.raises(LoadError, match="--tokenizer"):
        await reply_of(bare)
    assert await reply_of(bare, tokenizer=str(tiny_llama)) == await reply_of(tiny_llama)


async def test_tokenizer_option_outranks_the_models_own(tiny_llama, tmp_path):
    save_tokenizer(tmp_path, sentencepiece_backend(), chat_template="{{ eos_token }}")
    prompt_token_ids, _, _ = await reply_of(tiny_llama, tokenizer=str(tmp_path))
    assert prompt_token_ids == [2]


async def test_random_weights_with_a_tokenizer_take_text_and_grammars(bare, tiny_llama):
    (bare / "model.safetensors").unlink()
    async with AsyncEngine(bare, load_format="dummy", tokenizer=str(tiny_llama)) as engine:
        result = await engine.generate([user("hello")], SamplingParams(regex="[a-z]{3}"))
    assert re.fullmatch("[a-z]{3}", result.text)
