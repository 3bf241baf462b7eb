"""llguidance as a judge of texts, with a token for each byte."""

import functools

import llguidance

SPECIALS = {"<eos>": 256, "<call>": 257, "</call>": 258}


@functools.cache
def _tokenizer(names):
    return llguidance.LLTokenizer.from_tiktoken(
        encoder={bytes([byte]): byte for byte in range(256)},
        special_tokens={name: id_ for id_, name in enumerate(names, 256)},
        pattern=r"(?s).",
        eos_token=256,
    )


def judge(grammar, names=tuple(SPECIALS)):
    """Takes a list of ids. Raises `ValueError` for a grammar that llguidance refuses."""
    start = llguidance.LLMatcher(
        _tokenizer(names), llguidance.LLMatcher.grammar_from_lark(grammar), log_level=0
    )
    if start.is_error():
        raise ValueError(start.get_error())

    def accepts(ids):
        matcher = start.deep_copy()
        return matcher.try_consume_tokens(list(ids)) == len(ids) and matcher.is_accepting()

    return accepts
