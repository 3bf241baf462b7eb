"""Small trained tokenizers, one for each way that published ones treat spaces, and texts to try them on."""

import functools
import json
import random

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

WORDS = ["the", "then", "there", "answer", "is", "Paris", "yes", "no", "café", "12", "3.14", "Q"]
ODD = [
    *" \n\t.,:▁Ġ完🦊\x00\xa0ﬁ",
    "  ",
    "\n\n",
    "\r\n",
    "e\u0301",
    "<s>",
    "</s>",
    "<unk>",
    "<0x41>",
    "<tool>",
    "'s",
]


def varied_texts(count):
    rng = random.Random(0)
    parts = [*WORDS, *(" " + word for word in WORDS), *ODD]
    return ["", "Q\n\n1.", *("".join(rng.choices(parts, k=rng.randint(1, 8))) for _ in range(count - 2))]


def _trained(normalizer, pre_tokenizer, decoder, byte_fallback):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace() if byte_fallback else pre_tokenizer
    raw = [f"<0x{byte:02X}>" for byte in range(256)] if byte_fallback else []
    trainer = trainers.BpeTrainer(
        special_tokens=["<unk>", "<s>", "</s>", *raw],
        initial_alphabet=[] if byte_fallback else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" ".join(WORDS * 2), ".".join(WORDS * 2), "a\n\n\nb"], trainer)
    fields = json.loads(tokenizer.to_str())
    fields["added_tokens"] = fields["added_tokens"][:3]
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_tokens([AddedToken("<tool>", lstrip=True, rstrip=True, normalized=False)])
    return tokenizer


def _byte_level(prefix, normalizer=None):
    return _trained(
        normalizer, pre_tokenizers.ByteLevel(add_prefix_space=prefix), decoders.ByteLevel(), False
    )


def _sentencepiece(normalizer=None, pre_tokenizer=None):
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return _trained(normalizer, pre_tokenizer, decoders.Sequence(steps), True)


_MARK = normalizers.Replace(" ", "▁")
KINDS = {
    "byte-level": lambda: _byte_level(False),
    "byte-level with a prefix": lambda: _byte_level(True),
    "normalising": lambda: _byte_level(
        False, normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])
    ),
    "Prepend": lambda: _sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), _MARK])),
    "Replace": lambda: _sentencepiece(_MARK),
    "Metaspace first": lambda: _sentencepiece(None, pre_tokenizers.Metaspace("▁", "first", split=False)),
    "Metaspace after a split": lambda: _sentencepiece(
        None, pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    ),
}


@functools.cache
def tokenizer_of_kind(kind):
    return KINDS[kind]()
