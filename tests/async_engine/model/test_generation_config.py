import json

import pytest

from headrace import SamplingParams
from headrace.errors import LoadError
from headrace.model.generation_config import read_generation_config


@pytest.fixture
def read(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 7}')

    def read(**settings):
        if settings:
            (tmp_path / "generation_config.json").write_text(json.dumps(settings))
        return read_generation_config(tmp_path)

    return read


def test_sampling_defaults_and_end_tokens_are_read(read):
    sampling = {"temperature": 1, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 2}
    defaults, eos = read(do_sample=True, max_new_tokens=99, eos_token_id=[3, 0], **sampling)
    assert defaults == SamplingParams(max_tokens=99, **sampling)
    assert eos == {0, 3}


def test_end_token_comes_from_the_models_config_unless_one_is_named(read):
    assert read() == (SamplingParams(), {7})
    assert read(eos_token_id=None) == (SamplingParams(), {7})
    assert read(eos_token_id=0) == (SamplingParams(), {0})


def test_end_token_of_a_multimodal_model_may_be_in_its_text_config(read, tmp_path):
    config = tmp_path / "config.json"
    config.write_text('{"eos_token_id": null, "text_config": {"eos_token_id": 5}}')
    assert read()[1] == {5}
    config.write_text('{"eos_token_id": [5, 6], "text_config": {"eos_token_id": 5}}')
    assert read()[1] == {5, 6}
    config.write_text('{"text_config": {"eos_token_id": "</s>"}}')
    with pytest.raises(LoadError, match=r"/config\.json: eos_token_id is "):
        read()


def test_do_sample_false_is_greedy(read):
    assert read(do_sample=False, temperature=0.7)[0].temperature == 0


def test_file_that_spells_out_transformers_defaults_asks_for_nothing(read):
    neutral = {"num_beams": 1, "typical_p": 1.0, "min_length": 0, "bad_words_ids": None}
    assert read(max_length=20, pad_token_id=0, **neutral)[0] == SamplingParams()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 4),
        ("typical_p", 0.9),
        ("no_repeat_ngram_size", 3),
        ("suppress_tokens", [5]),
        ("min_length", 10),
        ("forced_bos_token_id", 0),
        ("penalty_alpha", 0.6),
        ("temperature", -1),
        ("top_p", "0,9"),
        ("max_new_tokens", -1),
        ("eos_token_id", "</s>"),
    ],
)
def test_setting_that_cannot_be_followed_is_refused_by_name(read, name, value):
    with pytest.raises(LoadError, match=f"generation_config.json: {name} is "):
        read(**{name: value})
