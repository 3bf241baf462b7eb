"""Attention among a prompt's tokens, and from new tokens to a cache and the prefixes that it continues."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm._sizes import round_up
from jfsm._trees import Tree
from jfsm.models.config import Attention
from jfsm.models.kernels import flash
from jfsm.models.kernels.library import in_place_of
from jfsm.models.layers.cache import Cache, KeysValues, Prefix
from jfsm.models.layers.chunks import in_chunks
from jfsm.models.layers.products import contract
from jfsm.models.partial_attention import FLOOR, Attended, Span, joined, with_sinks
from jfsm.models.sharding import whole_heads

_SHORTEST = 64
_KEPT_SCORE_BYTES = 1 << 24  # A gradient keeps them for every layer, and they are cheap to work out again.

_Attend: TypeAlias = Callable[[Array, KeysValues, Sequence[Span]], Attended]


class Groups(NamedTuple):
    """How the rows of a pass stand to a prefix. It is the same in every layer."""

    filled: Int[Array, "prefixes"]
    places: Int[Array, "batch"]  # of each row's first new token, counted from its prefix's first slot
    members: Int[Array, "prefixes group"] | None  # None for equal groups of rows, in order
    seats: Int[Array, "batch"] | None  # where each row is among the members

    def gather(self, rows: Array) -> Array:
        """From [batch, ...] to [prefixes, group, ...]."""
        if self.members is None:
            return rows.reshape(len(self.filled), -1, *rows.shape[1:])
        return rows.at[self.members].get(mode="clip")

    def scatter(self, groups: Array) -> Array:
        flat = groups.reshape(-1, *groups.shape[2:])
        return flat if self.seats is None else flat[self.seats]


class SharedKeys(NamedTuple):
    """One layer's part of a prefix."""

    seen: KeysValues
    groups: Groups


def groups_of(cache: Cache, prefix: Prefix) -> Groups:
    (parent, members), batch = prefix, len(cache.position)
    if members is None:
        return Groups(
            parent.filled, cache.position - parent.start.repeat(batch // len(parent.start)), None, None
        )
    each = jnp.arange(members.size, dtype=jnp.int32)
    seats = jnp.zeros(batch, jnp.int32).at[members.ravel()].set(each, mode="drop")
    return Groups(parent.filled, cache.position - parent.start[seats // members.shape[1]], members, seats)


def attend_causally(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    attention: Attention,
    cap: float | None,
    sinks: Float[Array, "heads"] | None = None,
) -> Float[Array, "batch kv_heads group time value_width"]:
    """Each token sees itself and those before it, so padding on the right needs no mask."""
    window = attention.window if (attention.window or seen.slots) < seen.slots else None
    has_sinks = sinks is not None  # They need the softmax's total, which the causal kernel does not give.

    def from_chunk(attend: _Attend, chunk: Array, first: Int[Array, ""] | int) -> Array:
        span = _up_to(first + jnp.arange(chunk.shape[3])[None], window)
        return with_sinks(attend(chunk, seen, [span]), sinks).astype(chunk.dtype)

    def plain() -> Array:
        attend = functools.partial(_attend, scale=attention.scale, cap=cap, is_partial=has_sinks)
        size = 4 * queries.size // queries.shape[-1]
        return in_chunks(functools.partial(from_chunk, attend), queries, size, _KEPT_SCORE_BYTES)

    def kernel() -> Array:
        if is_causal:
            return flash.attend_causally(queries, seen, attention.scale, cap)
        return from_chunk(functools.partial(flash.attend, scale=attention.scale, cap=cap), queries, 0)

    is_causal = window is None and not has_sinks
    is_taken = all(flash.takes(queries, array, is_causal) for array in seen)
    return in_place_of(plain, kernel) if is_taken else plain()


def attend_from(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    waiting: KeysValues | None,
    position: Int[Array, "batch"],
    attention: Attention,
    cap: float | None,
    negligible_bytes: int,
    shared: Sequence[SharedKeys] = (),
    depths: Int[Array, "batch time"] | None = None,
    sinks: Float[Array, "heads"] | None = None,
) -> Float[Array, "batch kv_heads group time value_width"]:
    """For tokens from each row's slot `position` on. They are in `seen`, or for a ring, in `waiting`."""
    time, window = queries.shape[3], attention.window
    parts = [seen, *([] if waiting is None else [waiting]), *(each.seen for each in shared)]

    def from_chunk(attend: _Attend, to_own: _Attend, chunk: Array, first: Int[Array, ""] | int) -> Array:
        slots = first + jnp.arange(chunk.shape[3])[None]
        offsets = slots if depths is None else depths[:, slots[0]]

        def from_slot(start: Int[Array, "batch 1"] | int, window: int | None) -> list[Span]:
            # A leaf does not see itself, since that would take a second span, and so a second kernel.
            span = _up_to(start + offsets, window)
            return [span if depths is None else span._replace(end=span.end - (offsets != slots))]

        if waiting is None:  # A cache holds no more than its window, so the window hides nothing.
            found = [to_own(chunk, seen, from_slot(position[:, None], None))]
        else:
            in_ring = _in_ring(position[:, None] + offsets, position, seen.slots)
            found = [to_own(chunk, seen, in_ring), attend(chunk, waiting, from_slot(0, window))]
        found += [_to_prefix(attend, chunk, offsets, *each, window) for each in shared]
        if len(found) > 1:
            found = jax.tree.map(lambda x: whole_heads(x, seen.keys.shape), found)
        return with_sinks(joined(found), sinks).astype(chunk.dtype)

    def plain() -> Array:
        is_partial = len(parts) > 1 or sinks is not None
        attend = functools.partial(_attend, scale=attention.scale, cap=cap, is_partial=is_partial)
        filled = position.max() + (time if waiting is None else 0)

        def to_own(chunk: Array, seen: KeysValues, spans: Sequence[Span]) -> Attended:
            return _on_front(lambda front: attend(chunk, front, spans), seen, filled, time, negligible_bytes)

        size = 4 * math.prod(queries.shape[:3]) * sum(part.slots for part in parts)
        return in_chunks(functools.partial(from_chunk, attend, to_own), queries, size, _KEPT_SCORE_BYTES)

    def takes(part: KeysValues) -> bool:
        return part is waiting or flash.takes(queries, part.keys, is_causal=False)

    def kernel() -> Array:
        def attend(chunk: Array, part: KeysValues, spans: Sequence[Span]) -> Attended:
            form = flash.attend if takes(part) else functools.partial(_attend, is_partial=True)
            return form(chunk, part, spans, attention.scale, cap)

        return from_chunk(attend, attend, queries, 0)

    # A short pass has few scores to store, so it may read a prefix in the plain form beside the kernel.
    is_taken = takes(seen) and (time < flash.LONG_PASS or all(map(takes, parts)))
    return in_place_of(plain, kernel) if is_taken else plain()


def _up_to(own: Int[Array, "#batch time"], window: int | None) -> Span:
    """What the tokens at these positions see: themselves, and those before them within the window."""
    return Span(None if window is None else jnp.maximum(own - window + 1, 0), own + 1)


def _in_ring(own: Int[Array, "batch time"], length: Int[Array, "batch"], window: int) -> list[Span]:
    """What later tokens see of a ring that has read `length`: of its last lap, and of the lap before."""
    first, end = jnp.maximum(own - window + 1, 0), length[:, None]
    return [Span(first - lap, end - lap) for lap in (end - end % window, end - end % window - window)]


def _to_prefix(
    attend: _Attend,
    queries: Float[Array, "batch kv_heads group time head_width"],
    offsets: Int[Array, "#batch time"],
    seen: KeysValues,
    groups: Groups,
    window: int | None,
) -> Attended:
    """The queries of all a prefix's rows are one long row, so its keys are read once for them all."""
    whole = functools.partial(whole_heads, like=seen.keys.shape)
    grouped = jnp.moveaxis(groups.gather(whole(queries)), 1, 3)
    spans = [Span(None, groups.filled[:, None])]
    if window is not None:  # A cache that is shorter than its window is a ring that has not gone round.
        places = groups.gather(groups.places[:, None] + offsets).reshape(len(grouped), -1)
        spans = _in_ring(places, groups.filled, window)[: 1 + (seen.slots == window)]
    long_rows = whole(grouped.reshape(*grouped.shape[:3], -1, grouped.shape[5]))

    def by_rows(x: Array) -> Array:
        by_members = whole(x).reshape(*grouped.shape[:5], -1)
        return whole(groups.scatter(jnp.moveaxis(by_members, 3, 1)))

    return jax.tree.map(by_rows, attend(long_rows, seen, spans))


def _on_front(
    attend: Callable[[KeysValues], Tree],
    seen: KeysValues,
    filled: Int[Array, ""],
    time: int,
    negligible_bytes: int,
) -> Tree:
    """Attends to the first slots of the cache: the shortest of a few lengths that covers the `filled` ones.

    Each length is a branch to compile, so none is made to save fewer than `negligible_bytes`. A GPU
    waits for the host at a branch, so it reads the whole cache unless the pass is a long chunk of a prompt.
    """
    bytes_per_slot = sum(array.nbytes for array in seen) // seen.slots
    negligible_bytes //= min(-(-time // 2), 8)  # The more tokens read a slot, the more it saves to skip it.

    def over(length: int) -> Tree:
        return attend(jax.tree.map(lambda array: array[:, :, :length], seen))

    def choose() -> Tree:
        lengths = [seen.slots]
        while lengths[0] * bytes_per_slot > negligible_bytes and lengths[0] > 2 * _SHORTEST:
            lengths.insert(0, max(lengths[0] // 2, _SHORTEST))
        if time > 1:  # Chunks of a prompt end on powers of two.
            rounded = {round_up(max(length, time)) for length in lengths[:-1]}
            lengths = [*sorted(length for length in rounded if length < seen.slots), seen.slots]
        too_short = (jnp.array(lengths[:-1], jnp.int32) < filled).sum()
        return lax.switch(too_short, [functools.partial(over, length) for length in lengths])

    if time >= flash.LONG_PASS:
        return choose()
    return lax.platform_dependent(cpu=choose, tpu=choose, default=functools.partial(over, seen.slots))


def _attend(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    spans: Sequence[Span],
    scale: float,
    cap: float | None,
    is_partial: bool = False,
) -> Attended:
    """The plain form. The query heads that share keys and values are rows of one product."""
    if (width := seen.keys.shape[-1]) == queries.shape[-1]:
        scores = _scores(queries, seen.keys)
    else:  # A latent is both a token's value and the first part of its key, and is cached once.
        scores = _scores(queries[..., :-width], seen.values) + _scores(queries[..., -width:], seen.keys)
    scores = capped(scores * scale, cap)
    visible = functools.reduce(jnp.logical_or, (span.mask(seen.slots) for span in spans))
    scores = jnp.where(visible[:, None, None], scores, FLOOR)
    peak = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    # XLA makes one kernel of a softmax, unless its total is wanted too. Then dividing later saves a pass.
    before, after = (1, total) if is_partial else (total, 1)
    shares = (weights / before).astype(seen.values.dtype)
    return Attended(contract("bkgts,bksh->bkgth", shares, seen.values) / after, peak, total)


def _scores(
    queries: Float[Array, "batch kv_heads group time head_width"],
    keys: Float[Array, "batch kv_heads slots head_width"],
) -> Float[Array, "batch kv_heads group time slots"]:
    def queries_first() -> Array:
        return contract("bkgth,bksh->bkgts", queries, keys)

    def keys_first() -> Array:
        """On a CPU, XLA copies the right operand into another order, so in a step the keys go on the left."""
        return jnp.moveaxis(lax.optimization_barrier(contract("bksh,bkgth->bksgt", keys, queries)), 2, -1)

    is_step = queries.shape[3] == 1
    return lax.platform_dependent(cpu=keys_first, default=queries_first) if is_step else queries_first()


def capped(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return x if cap is None else cap * jnp.tanh(x / cap)
