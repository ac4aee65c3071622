"""Loads a transformers model, and runs a step of many sequences through it."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from headrace.backends.cuda.start_up import is_for_want_of_a_compiler
from headrace.backends.hf.attention import IMPLEMENTATION, PagedCache, attending
from headrace.backends.host import check_weights_fit
from headrace.errors import LoadError
from headrace.model.files import CONFIG_FILES, INDEX_FILE
from headrace.model.hf_config import HfConfig
from headrace.model.plain_utf8 import in_plain_utf8
from headrace.scheduling.step import Span, Step

# Two sequences, each cut in a few places, with one-token pieces together in the last step.
_PROBE_CUTS = ((0, 9, 20, 21), (0, 3, 5, 6))
_PROBE_BLOCKS = ((2, 0), (1,))
PROBE_SLOTS, PROBE_POSITIONS = len(_PROBE_CUTS), max(map(max, _PROBE_CUTS))
"""What a cache must have room for, however low the options are."""
_FLOAT32_TOLERANCE = 1e-3
# In bfloat16, rounding alone puts the worst row of GPT-2 or of Granite's experts off by 13%.
# Recurrent layers put it off by more than 100%.
_HALF_TOLERANCE = 0.4


class HfModel:
    """Refuses an architecture that gives other logits this way than it does by itself."""

    def __init__(
        self, config: HfConfig, dtype: torch.dtype, device: torch.device, cache: PagedCache
    ) -> None:
        self._cache = cache
        self._model = _load(config, dtype).to(device)
        try:
            error = self._probe(config.vocab_size, device)
        except Exception as failure:
            if isinstance(failure, torch.OutOfMemoryError) or is_for_want_of_a_compiler(failure):
                raise
            raise config.refusal("it does not run on a paged cache", failure) from failure
        is_half = dtype != torch.float32
        if not error <= (_HALF_TOLERANCE if is_half else _FLOAT32_TOLERANCE):
            doubt = ", and dtype float32 would show whether rounding is to blame" if is_half else ""
            raise config.refusal(f"batched and in chunks, its logits are off by {error:.1%}{doubt}")

    @torch.inference_mode()
    def forward(self, step: Step) -> Tensor:
        paged = self._cache.begin(step)
        with attending(paged):
            logits: Tensor = self._model(
                paged.token_ids[None],
                position_ids=paged.positions[None],
                # Without one, transformers would guess at the sequences' ends from the positions.
                attention_mask=torch.ones_like(paged.token_ids)[None],
                use_cache=False,
                logits_to_keep=paged.logit_rows,
            ).logits[0]
        return logits[: len(step.logit_tokens)]

    @torch.inference_mode()
    def _probe(self, vocab_size: int, device: torch.device) -> float:
        """The worst row's error, as a share of its spread."""
        generator = torch.Generator().manual_seed(0)
        sequences = [torch.randint(vocab_size, (c[-1],), generator=generator) for c in _PROBE_CUTS]
        alone = [
            self._model(ids[None].to(device), use_cache=False).logits[0].float()
            for ids in sequences
        ]

        self._model.set_attn_implementation(IMPLEMENTATION)
        self.forward(Step.of([Span(0, 0, (0,), (0,))], (), ()))
        if not self._cache.block_bytes:
            raise NotImplementedError("it makes no call to the attention interface")
        self._cache.resize(sum(map(len, _PROBE_BLOCKS)))
        errors = []
        for piece in range(len(_PROBE_CUTS[0]) - 1):
            spans, wanted = [], []
            for slot, (cuts, blocks) in enumerate(zip(_PROBE_CUTS, _PROBE_BLOCKS, strict=True)):
                start, end = cuts[piece : piece + 2]
                spans.append(Span(slot, start, tuple(sequences[slot][start:end].tolist()), blocks))
                wanted.append(alone[slot][start:end])
            # Not every row, to see that the model keeps the ones asked for.
            expected = torch.cat(wanted)[1:]
            actual = self.forward(Step.of(spans, range(1, len(expected) + 1), ()))
            errors.append((actual - expected).std(1) / expected.std(1))
        return float(torch.cat(errors).max())


def _load(config: HfConfig, dtype: torch.dtype) -> Any:
    try:
        with torch.device("meta"):
            shell = AutoModelForCausalLM.from_config(config.whole, trust_remote_code=False)
    except Exception as error:
        raise config.refusal("transformers cannot build it", error) from error
    # On their way to a GPU too: transformers loads straight onto one only with accelerate.
    shrink = "dtype bfloat16" if dtype == torch.float32 else None
    check_weights_fit(shell.num_parameters() * dtype.itemsize, shrink)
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
