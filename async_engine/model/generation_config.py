"""The sampling defaults and end tokens that a model ships with."""

from pathlib import Path
from typing import Any

from headrace.checks import checked
from headrace.errors import InvalidRequest, LoadError
from headrace.model.files import read_json, refuse_settings
from headrace.model.gguf.file import GgufFile
from headrace.model.gguf.vocabulary import Vocabulary
from headrace.sampler.params import SamplingParams

# Settings that change which tokens are drawn, and the values at which they leave them alone.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "bad_words_ids": ([],),
    "suppress_tokens": ([],),
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([],),
    "stop_strings": ([],),
    "min_new_tokens": (0,),
    "min_length": (0,),
    "top_h": (),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "dola_layers": (),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "exponential_decay_length_penalty": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "force_words_ids": ([],),
    "watermarking_config": (),
}


def read_generation_config(folder: Path) -> tuple[SamplingParams, frozenset[int]]:
    path = folder / "generation_config.json"
    raw = read_json(path) if path.exists() else {}
    refuse_settings(path, raw, _NEUTRAL)
    try:
        defaults = SamplingParams(
            temperature=0.0 if raw.get("do_sample") is False else raw.get("temperature"),
            top_k=raw.get("top_k"),
            top_p=raw.get("top_p"),
            min_p=raw.get("min_p"),
            repetition_penalty=raw.get("repetition_penalty"),
            max_tokens=raw.get("max_new_tokens"),
        )
    except InvalidRequest as error:
        reason = str(error).replace("max_tokens", "max_new_tokens")
        raise LoadError(f"{path}: {reason}") from None
    return defaults, _end_tokens(path, raw)


def gguf_generation_config(file: GgufFile) -> tuple[SamplingParams, frozenset[int]]:
    def setting(name: str, kind: type = float) -> Any:
        return file.get(f"general.sampling.{name}", kind, None)

    try:
        defaults = SamplingParams(
            temperature=setting("temp"),
            top_k=setting("top_k", int),
            top_p=setting("top_p"),
            min_p=setting("min_p"),
            repetition_penalty=setting("penalty_repeat"),
        )
    except InvalidRequest as error:
        raise LoadError(f"{file.path}: in general.sampling, {error}") from None
    return defaults, Vocabulary(file).end_tokens()


def _end_tokens(path: Path, settings: dict[str, Any]) -> frozenset[int]:
    """Those of the generation config, or else of the model, or else of its text model."""
    if settings.get("eos_token_id") is None:
        path = path.with_name("config.json")
        settings = read_json(path)
    if settings.get("eos_token_id") is None and isinstance(settings.get("text_config"), dict):
        settings = settings["text_config"]
    try:
        eos = checked("eos_token_id", settings.get("eos_token_id"), int | list[int] | None)
    except InvalidRequest as error:
        raise LoadError(f"{path}: {error}") from None
    return frozenset([eos] if isinstance(eos, int) else eos or ())
