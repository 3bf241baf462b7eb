"""Text in which some names of tokens are escaped, so that they are encoded as ordinary text.

`ESCAPE` stands after the first character of such a name. An escaped chat is still a string, so it can pass
through a chat template, or through a library that keeps prompts as strings.
"""

import bisect
import itertools
import secrets
from typing import Any

from jfsm.tokens.pieces import backend_of
from jfsm.tokens.text.encoding import check_encodable, encode, require_tokenizer
from jfsm.tokens.vocabulary import Vocabulary

# Printable ASCII with no letter, so a template's `tojson`, `string`, `trim` and `upper` leave it as it is.
ESCAPE = "!80417296530218"

_Span = tuple[int, int, int]  # a token's id, and where it starts and ends in the text


def encode_escaped(vocabulary: Vocabulary, text: str, add_special_tokens: bool) -> list[int]:
    """The ids that the tokenizer would give if it did not know the escaped names."""
    if ESCAPE not in text:
        return encode(vocabulary, [text], add_special_tokens)[0]
    check_encodable(text)
    pieces = text.split(ESCAPE)
    text, escapes = "".join(pieces), list(itertools.accumulate(map(len, pieces[:-1])))
    tokenizer = require_tokenizer(vocabulary)
    found = added_tokens_in(tokenizer, text)
    kept = [span for span in found if bisect.bisect(escapes, span[1]) == bisect.bisect(escapes, span[2])]
    if kept == found:
        return encode(vocabulary, [text], add_special_tokens)[0]
    return _encode_with_only(kept, backend_of(tokenizer), text, add_special_tokens)


def added_tokens_in(tokenizer: Any, text: str) -> list[_Span]:
    """Where a `transformers` tokenizer reads an added token. A span may include spaces that it strips."""
    added = backend_of(tokenizer).get_added_tokens_decoder()
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    return [(id_, start, end) for id_, (start, end) in spans if id_ in added]


def _encode_with_only(kept: list[_Span], backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    """Encodes with a tokenizer that knows only the `kept` added tokens, under names that no text can guess.

    Encoding the pieces between them one by one would put a prefix space before each, and would keep a name's
    characters from merging with their neighbours.
    """
    import tokenizers

    added, secret = backend.get_added_tokens_decoder(), secrets.token_hex()
    aliases, ids, pieces, done = {}, [], [], 0
    for id_, start, end in kept:
        token = added[id_]
        if (start := text.find(token.content, start, end)) >= 0:  # Otherwise it is the unknown token.
            flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
            aliases[id_] = tokenizers.AddedToken(f"[{secret}{id_}]", **flags)
            ids.append(id_)
            pieces += [text[done:start], aliases[id_].content]
            done = start + len(token.content)
    text = "".join([*pieces, text[done:]])

    tokenizer = tokenizers.Tokenizer(backend.model)  # The model is shared, not copied.
    for part in ("normalizer", "pre_tokenizer", "post_processor"):
        if getattr(backend, part) is not None:
            setattr(tokenizer, part, getattr(backend, part))
    tokenizer.add_tokens(list(aliases.values()))
    encoded, real_ids, result = tokenizer.encode(text, add_special_tokens=add_special_tokens), iter(ids), []
    for id_, piece, (start, end) in zip(encoded.ids, encoded.tokens, encoded.offsets, strict=True):
        if secret in piece:
            result.append(next(real_ids))
        elif id_ in added and added[id_].content in text[start:end]:  # A Unigram model lists them as pieces.
            result += [token.id for character in piece for token in backend.model.tokenize(character)]
        else:
            result.append(id_)
    return result
