import pytest
import torch

from headrace.errors import LoadError
from headrace.load_tests.divergence import divergences
from tests.support.devices import all_logits, open_backend, random_tokens, read_model
from tests.support.gguf_files import Type, converted, read_gguf, write_gguf
from tests.support.models import TINY, random_model

TOKENS = random_tokens(60, TINY["vocab_size"])


def made_from(folder, kind, **settings):
    random_model("llama", **settings).save_pretrained(folder)
    return write_gguf(folder / "model.gguf", *converted(folder), lambda _: kind)


def predictions(model, source):
    with open_backend("reference", model, source) as run:
        return torch.distributions.Categorical(logits=all_logits(run, [TOKENS])[0])


def test_it_is_the_divergence_of_the_file_from_its_checkpoint(tmp_path):
    path = made_from(tmp_path, Type.Q4_0)
    pair = predictions(*read_model(tmp_path)), predictions(*read_gguf(path))

    exact, native = divergences(tmp_path, path, list(TOKENS))

    assert exact == pytest.approx(torch.distributions.kl_divergence(*pair).mean().item(), rel=1e-3)
    assert native != exact
    assert native < 1.1 * exact + 0.002


def test_a_file_of_another_model_is_refused(tmp_path):
    path = made_from(tmp_path / "one", Type.Q8_0)
    made_from(tmp_path / "other", Type.Q8_0, vocab_size=512)

    with pytest.raises(LoadError, match="was not made from"):
        divergences(tmp_path / "other", path, list(TOKENS))
