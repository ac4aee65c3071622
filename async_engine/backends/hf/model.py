"""Loads a transformers model, and runs a step of many sequences through it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from headrace.backends.hf.attention import IMPLEMENTATION, LayerCache, PagedStep
from headrace.backends.host import check_weights_fit
from headrace.cache.block_pool import BLOCK_SIZE
from headrace.errors import LoadError
from headrace.model.files import CONFIG_FILES, INDEX_FILE
from headrace.model.hf_config import HfConfig
from headrace.model.plain_utf8 import in_plain_utf8
from headrace.scheduling.step import Span

# Two sequences, each cut in a few places, with one-token pieces together in the last step.
_PROBE_CUTS = ((0, 9, 20, 21), (0, 3, 5, 6))
_PROBE_BLOCKS = ((2, 0), (1,))
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.05


class HfModel:
    """Refuses an architecture that gives other logits this way than it does by itself."""

    def __init__(self, config: HfConfig, dtype: torch.dtype) -> None:
        self._caches: list[LayerCache] = []
        self._model = _load(config, dtype)
        try:
            error = self._probe(config.vocab_size)
        except Exception as failure:
            raise config.refusal("it does not run on a paged cache", failure) from failure
        if not error <= (_FLOAT32_TOLERANCE if dtype == torch.float32 else _HALF_TOLERANCE):
            raise config.refusal(f"batched and in chunks, its logits are off by {error:.1%}")

    @property
    def block_bytes(self) -> int:
        return sum(half[:BLOCK_SIZE].nbytes for cache in self._caches for half in cache)

    def resize_cache(self, blocks: int) -> None:
        places = blocks * BLOCK_SIZE
        self._caches = [
            (keys.new_empty(places, *keys.shape[1:]), values.new_empty(places, *values.shape[1:]))
            for keys, values in self._caches
        ]

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], logit_tokens: Sequence[int]) -> Tensor:
        """The spans hold real ids, none that is still to be fed back."""
        step = PagedStep(self._caches, spans)
        token_ids = torch.tensor([[token for span in spans for token in span.token_ids]])
        kept = torch.tensor(logit_tokens or (0,))
        reset = PagedStep.current.set(step)
        try:
            logits: Tensor = self._model(
                token_ids,
                position_ids=step.positions[None],
                # Without one, transformers would guess at the sequences' ends from the positions.
                attention_mask=torch.ones_like(token_ids),
                use_cache=False,
                logits_to_keep=kept,
            ).logits[0]
        finally:
            PagedStep.current.reset(reset)
        return logits[: len(logit_tokens)].float()

    @torch.inference_mode()
    def _probe(self, vocab_size: int) -> float:
        """The worst row's error, as a share of its spread."""
        generator = torch.Generator().manual_seed(0)
        sequences = [torch.randint(vocab_size, (c[-1],), generator=generator) for c in _PROBE_CUTS]
        alone = [self._model(ids[None], use_cache=False).logits[0].float() for ids in sequences]

        self._model.set_attn_implementation(IMPLEMENTATION)
        self.forward([Span(0, 0, (0,), (0,))], ())
        if not self._caches:
            raise NotImplementedError("it makes no call to the attention interface")
        self.resize_cache(sum(map(len, _PROBE_BLOCKS)))
        errors = []
        for piece in range(len(_PROBE_CUTS[0]) - 1):
            spans, wanted = [], []
            for slot, (cuts, blocks) in enumerate(zip(_PROBE_CUTS, _PROBE_BLOCKS, strict=True)):
                start, end = cuts[piece : piece + 2]
                spans.append(Span(slot, start, tuple(sequences[slot][start:end].tolist()), blocks))
                wanted.append(alone[slot][start:end])
            # Not every row, to see that the model keeps the ones asked for.
            expected = torch.cat(wanted)[1:]
            actual = self.forward(spans, range(1, len(expected) + 1))
            errors.append((actual - expected).std(1) / expected.std(1))
        return float(torch.cat(errors).max())


def _load(config: HfConfig, dtype: torch.dtype) -> Any:
    try:
        with torch.device("meta"):
            shell = AutoModelForCausalLM.from_config(config.whole, trust_remote_code=False)
    except Exception as error:
        raise config.refusal("transformers cannot build it", error) from error
    check_weights_fit(shell.num_parameters() * dtype.itemsize, "dtype bfloat16")
    try:
        with in_plain_utf8(config.folder, (*CONFIG_FILES, INDEX_FILE)) as folder:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation="eager",
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                output_loading_info=True,
            )
    except Exception as error:
        advice = "its safetensors weights did not load, so check them or download them again"
        raise config.refusal(advice, error) from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise LoadError(
            f"the weights in {config.folder} lack {missing[0]}, which config.json implies"
        )
    return model
