"""Real grammars and masks, without a model."""

import string
from itertools import product

import tokenizers

from headrace.sampler.grammar import Constraint
from headrace.sampler.mask_thread import MaskThread

EOS = 0
LETTERS = string.ascii_lowercase


def _tokenizer():
    """Every byte, and every word of two or three letters: enough to make a mask real work."""
    words = ["".join(each) for length in (2, 3) for each in product(LETTERS, repeat=length)]
    texts = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(texts)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


TOKENIZER = _tokenizer()
COMPILER_ARGUMENTS = TOKENIZER.to_str(), TOKENIZER.get_vocab_size(), [EOS]


async def say(*turns):
    """Steps grammars together, each through its text. Gives "ok", "refused" or its error."""
    thread = MaskThread(1)
    unsaid = {grammar: [*TOKENIZER.encode(text).ids, EOS] for grammar, text in turns}
    outcomes = dict.fromkeys(unsaid, "ok")
    while unsaid:
        masks = await thread.make([Constraint(0, grammar, ()) for grammar in unsaid])
        for grammar, bits in zip(list(unsaid), masks.bits, strict=True):
            token_id = unsaid[grammar].pop(0)
            if bits[token_id // 32] >> token_id % 32 & 1:
                grammar.advance(token_id)
            else:
                outcomes[grammar] = grammar.error or "refused"
            if outcomes[grammar] != "ok" or not unsaid[grammar]:
                del unsaid[grammar]
    return list(outcomes.values())
