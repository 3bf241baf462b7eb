"""Guesses at each row's next tokens. They change how many passes a row takes, and never what it writes.

A guess is the allowed token with the best score. Tokens score for being common, for having followed the row's
last tokens before, and where the mask leaves little choice, for being long: that is how a tokenizer splits
fixed text. It needs only masks, so it serves every matcher and every saved table.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import repeat_rows
from jfsm.decode.engine.request import Drafting, Request
from jfsm.decode.engine.rows import Rows
from jfsm.decode.engine.step import Cursor, mask_logits
from jfsm.decode.engine.survey import likeliest
from jfsm.decode.results.generation import RUNNING
from jfsm.matchers import past_healing
from jfsm.tokens import Vocabulary, token_sizes

_NARROW, _VERY_NARROW = 64, 8  # A mask of no more tokens than these is mostly fixed text.
# Scores are log-odds, rounded from a fit to JSON in two vocabularies.
_PER_LOG_ID, _ONE_BYTE, _PER_NARROW_BYTE = -0.8, -2.0, 1.2
# By a token's evidence: not in the row, in it, or in it after the same 1, 2, 3 or 4 tokens as now.
_BONUS = np.array([0, 4, 8, 9.5, 10, 10.5], np.float32)
_CHANCE = np.array([[0, 0.05, 0.3, 0.55, 0.7, 0.85], [0.65, 0.65, 0.85, 0.85, 0.85, 0.9]], np.float32)
_LONGEST_MATCH = len(_BONUS) - 2
_PRIOR_HITS, _MEMORY, _SUREST, _HOPELESS = 2.0, 0.95, 0.97, 0.1


class Draft(NamedTuple):
    tokens: Int[Array, "batch guesses"]
    chance: Float[Array, "batch guesses"]  # that each is right if those before it are, before any `trust`
    start: Int[Array, "batch"]  # the row's length when they were made
    hits: Float[Array, "batch"]  # among its recent guesses
    expected_hits: Float[Array, "batch"]

    @property
    def reach(self) -> Float[Array, "batch guesses"]:
        """The chance that the guesses are right up to each, given how the row's have fared."""
        trust = (self.hits + _PRIOR_HITS) / (self.expected_hits + _PRIOR_HITS)
        return jnp.cumprod(jnp.minimum(self.chance * trust[:, None], _SUREST), axis=1)

    def pays(self, running: Bool[Array, "batch"], cost: float) -> Bool[Array, ""]:
        """Whether checking it is expected to give more tokens than plain passes of the same cost."""
        return jnp.where(running, 1 + self.reach.sum(axis=1) - cost, 0).sum() > 0


class _Chain(NamedTuple):
    done: Int[Array, ""]
    draft: Draft
    matcher: PyTree
    running: Bool[Array, "batch"]
    match: Int[Array, "batch places"]  # how many tokens before each place equal the row's last ones


def no_draft(rows: Rows, drafting: Drafting) -> Draft:
    shape, zeros = (len(rows.finish), drafting.tokens), jnp.zeros(len(rows.finish), jnp.float32)
    return Draft(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32), rows.cursor.length, zeros, zeros)


def next_draft(request: Request, rows: Rows, last: Draft, drafting: Drafting) -> Draft:
    # Guesses leave healing out, which makes a smaller program. A wrong one costs only time.
    matcher, state = past_healing(request.rules.matcher, rows.cursor.matcher)
    rules, length = dataclasses.replace(request.rules, matcher=matcher), rows.cursor.length
    text, match = _text(request, rows)

    def guess(chain: _Chain) -> _Chain:
        index, draft, cursor = chain.done, chain.draft, Cursor(length + chain.done, chain.matcher, None)
        token, chance = _best(rules.allowed(cursor), text, chain.match, rules.vocabulary)
        cursor = Cursor(cursor.length + 1, rules.matcher.advance(cursor.matcher, token), None)
        # A token that ends its row needs no guessing, since nothing is picked after it.
        running = chain.running & (rules.finish(cursor, jnp.zeros_like(chain.running)) == RUNNING)
        here = jnp.arange(drafting.tokens, dtype=jnp.int32)[None] == index
        draft = draft._replace(
            tokens=jnp.where(here, token[:, None], draft.tokens),
            chance=jnp.where(here & running[:, None], chance[:, None], draft.chance),
        )
        return _Chain(index + 1, draft, cursor.matcher, running, _shifted(text, chain.match, token))

    def has_hope(chain: _Chain) -> Bool[Array, ""]:
        is_likely = chain.draft.reach[:, chain.done - 1].max() > _HOPELESS
        return (chain.done == 0) | (is_likely & (chain.done < drafting.tokens))

    draft = no_draft(rows, drafting)
    chain = _Chain(jnp.int32(0), draft, state, rows.finish == RUNNING, match)
    if drafting.cost is None:
        return lax.fori_loop(0, drafting.tokens, lambda _, c: guess(c), chain, unroll=drafting.unroll).draft
    return lax.while_loop(has_hope, guess, chain._replace(draft=_judged(draft, last, rows))).draft


def _text(request: Request, rows: Rows) -> tuple[Int[Array, "batch places"], Int[Array, "batch places"]]:
    """Each row's prompt and output, with -1 for padding, and the match at each place."""
    prompts, length, written = request.prompts, rows.cursor.length, rows.history.token
    prompt = repeat_rows(jnp.where(prompts.mask, prompts.tokens, -1), len(length) // len(prompts.tokens))
    text = jnp.hstack([prompt, jnp.where(jnp.arange(written.shape[1])[None] < length[:, None], written, -1)])
    match = jnp.zeros_like(text)
    for back in range(_LONGEST_MATCH, 0, -1):
        match = _shifted(text, match, text[jnp.arange(len(text)), prompt.shape[1] + length - back])
    return text, match


def _shifted(
    text: Int[Array, "batch places"], match: Int[Array, "batch places"], token: Int[Array, "batch"]
) -> Int[Array, "batch places"]:
    """The matches once each row has one more token."""
    longer = jnp.where((text == token[:, None]) & (text >= 0), jnp.minimum(match + 1, _LONGEST_MATCH), 0)
    return jnp.pad(longer[:, :-1], ((0, 0), (1, 0)))


def _best(
    allowed: Bool[Array, "batch vocab"] | None,
    text: Int[Array, "batch places"],
    match: Int[Array, "batch places"],
    vocabulary: Vocabulary,
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    """A guess for each row, and its chance."""
    each_row, (common, size) = jnp.arange(len(text)), map(jnp.asarray, _priors(vocabulary))
    choices = jnp.full(len(text), _NARROW + 1) if allowed is None else allowed.sum(axis=1)
    narrow = choices <= _NARROW
    per_byte = jnp.where(narrow, np.float32(_PER_NARROW_BYTE), 0)[:, None]

    def prior(tokens: Int[Array, "#batch n"]) -> Float[Array, "batch n"]:
        return common[tokens] + per_byte * size[tokens]

    possible = (text >= 0) & (allowed is None or allowed[each_row[:, None], text])
    scores = jnp.where(possible, prior(text) + jnp.asarray(_BONUS)[match + 1], -jnp.inf)
    place = lax.argmax(scores, 1, jnp.int32)
    token, evidence = text[each_row, place], match[each_row, place] + 1
    if allowed is not None:
        by_token = common[None] + per_byte * size[None]
        unseen, _ = likeliest(mask_logits(by_token, allowed))
        is_better = prior(unseen[:, None])[:, 0] > scores[each_row, place]
        token, evidence = jnp.where(is_better, unseen, token), jnp.where(is_better, 0, evidence)
    # A choice among many single bytes, such as digits, is narrow but not fixed.
    is_fixed = narrow & ((choices <= _VERY_NARROW) | (size[token] > 1))
    return jnp.maximum(token, 0), jnp.asarray(_CHANCE)[is_fixed.astype(jnp.int32), evidence]


@functools.lru_cache(maxsize=8)
def _priors(vocabulary: Vocabulary) -> tuple[Float[np.ndarray, "vocab"], Float[np.ndarray, "vocab"]]:
    """Each token's score for being common, and its bytes."""
    size = token_sizes(vocabulary)
    # Tokenizers list their common tokens early, but begin with all the single bytes, however rare.
    common = _PER_LOG_ID * np.log(np.maximum(np.arange(len(size)), 256)) + _ONE_BYTE * (size <= 1)
    return common.astype(np.float32), size.astype(np.float32)


def _judged(draft: Draft, last: Draft, rows: Rows) -> Draft:
    """With the record of `last`, by what the rows went on to write. Even a plain pass judges one guess."""
    places = last.start[:, None] + jnp.arange(last.tokens.shape[1], dtype=jnp.int32)[None]
    judged = (places < rows.cursor.length[:, None]) & (last.chance > 0)
    right = rows.history.token[jnp.arange(len(places))[:, None], places] == last.tokens
    return draft._replace(
        hits=_MEMORY * last.hits + (judged & right).sum(axis=1, dtype=jnp.float32),
        expected_hits=_MEMORY * last.expected_hits + jnp.where(judged, last.chance, 0).sum(axis=1),
    )
