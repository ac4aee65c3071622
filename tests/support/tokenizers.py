"""Tokenizer folders: real ones from the Hub, and a small one in the style of Llama 2."""

import json
import string
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

INSTRUCT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ message.content + eos_token }}"
    "{% else %}[INST] {{ message.content | trim }} [/INST]{% endif %}{% endfor %}"
)


def hub_tokenizer_folder(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"]))


def sentencepiece_backend(words=("▁hello", "▁world", "▁the", "▁a", "ing", "▁▁")):
    """BPE with byte fallback that adds BOS. Ids 0 to 2 are <unk>, <s> and </s>."""
    special = ["<unk>", "<s>", "</s>"]
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    tokens = [
        *special,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *("▁" + string.ascii_letters + string.punctuation),
        *(left + right for left, right in merges),
    ]
    vocab = {token: token_id for token_id, token in enumerate(dict.fromkeys(tokens))}
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return backend


def save_tokenizer(folder, backend, chat_template=INSTRUCT_TEMPLATE):
    backend.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": chat_template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
