"""Prompt lookup: guesses that a row is copying from its prompt or from its own output.

It finds the row's last bytes earlier in the text, and proposes what followed them there. It compares bytes
and not tokens, because a copy is often tokenised differently: a prompt has ` Lisbon` as one token, but after
a quote the model writes `L`, `is` and `bon`.

At the start of a value no bytes match yet. So it also proposes the *names* in the prompt, which are words
that begin with a capital or a digit, from the last place that the row copied onwards.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jfsm.decode.engine.guesser import NO_GUESS, Guesser, Proposals, Question
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.rows import Rows, text_of
from jfsm.tokens import Vocabulary, spellings, suffixes

_MATCH = 16  # It compares this many bytes, and keeps no more of a token.
# The buffer has this many bytes for each token. If a row's tokens are longer, its oldest bytes are
# overwritten.
_BYTES_PER_TOKEN = 5
_WORD = 4  # A match of this many bytes counts even if it lacks the start of its word.
_BUCKETS = 3
_DEPTHS = 16  # the depths of a draft for which `_Text.copied` has a column
_GRADES = (1, 2, 4, 8, 15)  # the sizes in bytes that divide matches into kinds
# These scale the prior of the single longest match, of one that ties for longest, and of a shorter one.
_RANK_WEIGHTS = np.array([1, 1 / 2, 1 / 4], np.float32)
_COPIES = len(_RANK_WEIGHTS) * 4 * (len(_GRADES) + 1)  # the number of kinds of copies
_SPACE, _IS_NAME, _TOKEN_SHIFT = ord(" "), 256, 9


class _Text(NamedTuple):
    """Each row's prompt and output, as a ring buffer with an entry for each byte."""

    ring: Int[Array, "batch room"]  # entries as in `PromptLookup`, or -1 where there is none yet
    size: Int[Array, "batch"]  # how many entries were ever added
    prompt_size: Int[Array, "batch"]
    last: Int[Array, "batch match"]  # the bytes before the next guess
    # At each depth of the draft, the furthest place in the prompt that the row has copied.
    copied: Int[Array, "batch depths"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PromptLookup(Guesser):
    """Holds an entry for each byte of each token, in the order of `Spellings`.

    From its low bits up, an entry has the byte, in a form that ignores case and quotes; a bit that says
    whether it may begin a name; and the token with which a copy from that byte begins.
    """

    entries: Int[Array, "places"]
    start: Int[Array, "vocab"]
    size: Int[Array, "vocab"]

    kinds = _COPIES + 4

    def new_rows(self, request: Request, rows: Rows) -> _Text:
        count, capacity = rows.history.token.shape
        room = max(_BYTES_PER_TOKEN * (request.prompts.tokens.shape[1] + capacity), _MATCH)
        ring, zeros = jnp.full((count, room), -1, jnp.int32), jnp.zeros(count, jnp.int32)
        return _Text(ring, zeros, zeros, ring[:, :_MATCH], jnp.zeros((count, _DEPTHS), jnp.int32))

    def enter(self, own: _Text, request: Request, rows: Rows, enters: Bool[Array, "batch"] | None) -> _Text:
        tokens, empty = text_of(request, rows), self.new_rows(request, rows)
        sizes = jnp.where(tokens >= 0, self.size[tokens], 0)[:, : request.prompts.tokens.shape[1]]
        copied = empty.copied if enters is None else jnp.where(enters[:, None], 0, own.copied)
        prompt_size = sizes.sum(axis=1, dtype=jnp.int32)
        return self._with(empty, tokens, tokens >= 0)._replace(prompt_size=prompt_size, copied=copied)

    def follow(self, own: _Text, tokens: Int[Array, "batch n"], counts: Int[Array, "batch"]) -> _Text:
        copied = own.copied[jnp.arange(len(counts)), (counts - 1).clip(0, _DEPTHS - 1)]
        own = own._replace(copied=jnp.broadcast_to(copied[:, None], own.copied.shape))
        return self._with(own, tokens, jnp.arange(tokens.shape[1], dtype=jnp.int32)[None] < counts[:, None])

    def propose(
        self, memory: None, own: _Text, request: Request, question: Question
    ) -> tuple[Proposals, _Text]:
        ring, last, room = own.ring, self._last_bytes(own, question), own.ring.shape[1]
        tokens, before = ring >> _TOKEN_SHIFT, jnp.hstack([ring[:, -_MATCH:], ring]) & 255
        match, has_start = jnp.zeros_like(ring), jnp.zeros(ring.shape, bool)
        for back, byte in enumerate(jnp.split(last, _MATCH, axis=1)):
            is_same = before[:, back : back + room] == byte
            match, has_start = jnp.where(is_same, match + 1, 0), is_same & (has_start | ~_is_letter(byte))
        is_open = ring >= 0
        if question.allowed is not None:
            is_open &= jnp.take_along_axis(question.allowed, tokens, axis=1, mode="clip")
        oldest = own.size[:, None] - room
        recency = (jnp.arange(room, dtype=jnp.int32)[None] - oldest) % room

        # A short match that lacks the start of the last word counts as one byte. The latest place wins a tie.
        match = jnp.where(has_start | (match >= _WORD), match, jnp.minimum(match, 1))
        is_name = (ring & _IS_NAME > 0) & (before[:, _MATCH - 1 : -1] == _SPACE) & (match == 1)
        is_name &= (oldest + recency >= own.copied[:, -1:]) & (oldest + recency < own.prompt_size[:, None])
        # A sort key includes its position, since a reduction that tracks an index is slow. Tokens are split
        # into buckets, and the best position in each gives several different proposals from one reduction.
        sort_key = jnp.where(is_name, room - recency, match * room + recency)
        bucket = jnp.where(is_open & (match > 0), tokens % _BUCKETS + jnp.where(is_name, _BUCKETS, 0), -1)
        is_in = bucket[:, None] == jnp.arange(2 * _BUCKETS, dtype=jnp.int32)[None, :, None]
        # Without the barrier, XLA makes a reduction for each half.
        best = lax.optimization_barrier(jnp.where(is_in, sort_key[:, None], 0).max(axis=2))
        copies, names = jnp.split(best, 2, axis=1)

        def entries(places: Int[Array, "batch buckets"], sort_keys: Int[Array, "batch buckets"]) -> Array:
            return jnp.where(sort_keys > 0, jnp.take_along_axis(ring, places % room, axis=1, mode="clip"), -1)

        place = oldest + _most(copies) % room
        is_further = (
            (_most(copies) >= 2 * room) & (place < own.prompt_size[:, None]) & (place > own.copied[:, -1:])
        )
        copied = jnp.where(is_further, place, own.copied[:, -1:])
        is_later = jnp.arange(_DEPTHS, dtype=jnp.int32)[None] >= jnp.minimum(question.depth, _DEPTHS - 1)
        own = own._replace(last=last, copied=jnp.where(is_later, copied, own.copied))
        found = (
            _copies(
                entries(oldest + copies, copies),
                entries(oldest + copies + 1, copies),
                copies // room,
                last[:, -1:],
            ),
            _names(entries(oldest - names, names), names == _most(names)),
        )
        return jax.tree.map(lambda *both: jnp.hstack(both), *found), own

    def _last_bytes(self, own: _Text, question: Question) -> Int[Array, "batch match"]:
        offsets, at = np.arange(_MATCH, dtype=np.int32)[None], jax.vmap(operator.getitem)
        written = at(own.ring, (own.size[:, None] - _MATCH + offsets) % own.ring.shape[1])
        written = jnp.where(written < 0, -1, written & 255)  # An empty place matches none.
        guess = question.node.recent[:, -1:]
        joined = jnp.hstack([own.last, self.entries[self.start[guess] + offsets] & 255])
        return jnp.where(question.depth == 0, written, at(joined, self.size[guess] + offsets))

    def _with(self, own: _Text, tokens: Int[Array, "batch n"], is_real: Bool[Array, "batch n"]) -> _Text:
        """Appends the bytes of the real tokens to each row's buffer."""
        sizes, room = jnp.where(is_real, self.size[tokens], 0), own.ring.shape[1]
        ends = own.size[:, None] + sizes.cumsum(axis=1)
        offsets = np.arange(_MATCH, dtype=np.int32)[None, None]
        places = (ends - sizes)[..., None] + offsets
        is_kept = (offsets < sizes[..., None]) & (places >= ends[:, -1:, None] - room)
        at = jnp.arange(len(tokens))[:, None, None], jnp.where(is_kept, places % room, room)
        ring = own.ring.at[at].set(self.entries[self.start[tokens][..., None] + offsets], mode="drop")
        return own._replace(ring=ring, size=ends[:, -1])


def _copies(
    entries: Int[Array, "batch buckets"],
    following: Int[Array, "batch buckets"],
    matches: Int[Array, "batch buckets"],
    last: Int[Array, "batch 1"],
) -> Proposals:
    """Makes the proposals that continue a match.

    A copy seldom stops inside a word. So a short match inside a word gets as high a prior as a long one
    between words.
    """
    is_in_word = _is_letter(last) & _is_letter(entries & 255)
    boundary = jnp.where(is_in_word, 0, jnp.where(entries & 255 == _SPACE, 2 + (following & _IS_NAME > 0), 1))
    is_longest = matches == _most(matches)
    ties = sum(jnp.split(is_longest.astype(jnp.int32), _BUCKETS, axis=1))
    rank = jnp.where(is_longest, jnp.minimum(ties - 1, 1), 2)
    grade = sum((matches > least).astype(jnp.int32) for least in _GRADES)
    evidence = matches.astype(jnp.float32)
    priors = (
        jnp.asarray(_RANK_WEIGHTS)[rank] * evidence / (evidence + jnp.where(is_in_word & (matches > 1), 1, 8))
    )
    return Proposals(_tokens(entries), (rank * 4 + boundary) * (len(_GRADES) + 1) + grade, priors)


def _names(entries: Int[Array, "batch buckets"], is_next: Bool[Array, "batch buckets"]) -> Proposals:
    kinds = _COPIES + 2 * (entries & 255 <= ord("9")).astype(jnp.int32) + is_next
    return Proposals(_tokens(entries), kinds, jnp.where(is_next, np.float32(1 / 4), np.float32(1 / 8)))


def _most(values: Int[Array, "batch buckets"]) -> Int[Array, "batch 1"]:
    """Takes the maximum over the buckets elementwise, since a reduction would be a kernel of its own."""
    return functools.reduce(jnp.maximum, jnp.split(values, _BUCKETS, axis=1))


def _tokens(entries: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    return jnp.where(entries < 0, NO_GUESS, entries >> _TOKEN_SHIFT)


def _is_letter(byte: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """Whether a byte is an ASCII letter or digit. Other scripts may lack spaces, so they form no words."""
    return ((byte >= ord("a")) & (byte <= ord("z"))) | ((byte >= ord("0")) & (byte <= ord("9")))


@functools.lru_cache(maxsize=4)
def prompt_lookup(vocabulary: Vocabulary) -> PromptLookup:
    whole = spellings(vocabulary)
    data, start, size, piece = jax.device_get(
        (whole.data, whole.start, whole.size, suffixes(vocabulary).piece)
    )
    tokens = np.pad(piece, (0, len(data) - len(piece)))
    tokens[start[size > 0]] = np.flatnonzero(size > 0)
    # A value in JSON begins after a quote, and often with a capital, where the prompt had a space and none.
    plain = np.frombuffer(data.tobytes().lower().translate(bytes.maketrans(b"\"'(\n", b"    ")), np.uint8)
    is_name = np.isin(data, list(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"))
    entries = tokens << _TOKEN_SHIFT | is_name * _IS_NAME | plain
    with jax.ensure_compile_time_eval():
        return PromptLookup(*jax.device_put((entries.astype(np.int32), start, size.clip(max=_MATCH))))
