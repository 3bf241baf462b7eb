"""Attention among a prompt's tokens, and from new tokens to a cache and the prefixes that it continues."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm._sizes import round_up
from jfsm._trees import Tree
from jfsm.models.config import Attention
from jfsm.models.layers import cudnn
from jfsm.models.layers.cache import Cache, KeysValues, Prefix, ring_positions
from jfsm.models.layers.chunks import in_chunks
from jfsm.models.layers.products import contract
from jfsm.models.sharding import hint, whole_heads

_SHORTEST = 64
_LONG_PASS = 32  # tokens of each row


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


class _Attended(NamedTuple):
    """Attention to some of the keys. `log_total` is the log of their softmax's denominator."""

    mean: Float[Array, "batch kv_heads group time head_width"]
    log_total: Float[Array, "batch kv_heads group time 1"]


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
) -> Float[Array, "batch kv_heads group time head_width"]:
    """Each token sees itself and those before it, so padding on the right needs no mask."""

    def plain(queries: Array, seen: KeysValues) -> Array:
        def from_chunk(chunk: Array, first: Int[Array, ""] | int) -> Array:
            distance = first + jnp.arange(chunk.shape[3])[:, None] - jnp.arange(seen.slots)[None]
            visible = (distance >= 0) & (distance < (attention.window or seen.slots))
            return _attend(chunk, [seen], visible[None], attention.scale, cap).mean.astype(chunk.dtype)

        return in_chunks(from_chunk, queries, bytes_per_token=4 * queries.size // queries.shape[-1])

    if seen.slots == 1 or not cudnn.can_attend(queries, cap):
        return plain(queries, seen)
    return cudnn.in_place_of(plain, functools.partial(cudnn.attend_causally, attention=attention))(
        queries, seen
    )


def attend_to_filled(
    queries: Float[Array, "batch kv_heads group 1 head_width"],
    seen: KeysValues,
    filled: Int[Array, "batch"],
    attention: Attention,
    cap: float | None,
    negligible_bytes: int,
    shared: Sequence[SharedKeys] = (),
) -> Float[Array, "batch kv_heads group 1 head_width"]:
    """Over each row's first `filled` slots."""

    def plain(queries: Array, seen: KeysValues, filled: Int[Array, "batch"]) -> Array:
        def over(front: KeysValues) -> _Attended:
            visible = jnp.arange(front.slots)[None, None] < filled[:, None, None]
            return _attend(queries, [front], visible, attention.scale, cap, bool(shared))

        own = _on_front(over, seen, filled.max(), 1, negligible_bytes)
        return _with_shared(own, queries, 0, shared, attention, cap)

    if shared or seen.slots == 1 or not cudnn.can_attend(queries, cap):
        return plain(queries, seen, filled)
    return cudnn.in_place_of(plain, functools.partial(cudnn.attend_to_filled, scale=attention.scale))(
        queries, seen, filled
    )


def attend_from(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    waiting: KeysValues | None,
    position: Int[Array, "batch"],
    attention: Attention,
    cap: float | None,
    negligible_bytes: int,
    shared: Sequence[SharedKeys] = (),
) -> Float[Array, "batch kv_heads group time head_width"]:
    """For tokens from each row's slot `position` on. They are in `seen`, or for a ring, in `waiting`."""
    time = queries.shape[3]

    def over(front: KeysValues) -> Array:
        parts, held = [front], jnp.arange(front.slots)[None]
        if waiting is not None:
            in_ring = ring_positions(position, seen.slots)[:, : front.slots]
            parts, held = [front, waiting], jnp.hstack([in_ring, position[:, None] + jnp.arange(time)[None]])

        def from_chunk(chunk: Array, first: Int[Array, ""] | int) -> Array:
            own = position[:, None, None] + first + jnp.arange(chunk.shape[3])[None, :, None]
            oldest = 0 if attention.window is None else jnp.maximum(own - attention.window + 1, 0)
            visible = (oldest <= held[:, None]) & (held[:, None] <= own)
            attended = _attend(chunk, parts, visible, attention.scale, cap, bool(shared))
            return _with_shared(attended, chunk, first, shared, attention, cap)

        slots = held.shape[1] + sum(each.seen.slots for each in shared)
        return in_chunks(from_chunk, queries, 4 * math.prod(queries.shape[:3]) * slots)

    return _on_front(over, seen, position.max() + (time if waiting is None else 0), time, negligible_bytes)


def _with_shared(
    own: _Attended,
    queries: Float[Array, "batch kv_heads group time head_width"],
    first: Int[Array, ""] | int,
    shared: Sequence[SharedKeys],
    attention: Attention,
    cap: float | None,
) -> Float[Array, "batch kv_heads group time head_width"]:
    """Joins attention to a row's own slots with that to its prefixes, each by its share of the softmax.

    The queries are those of the pass's tokens from `first` on.
    """
    time = queries.shape[3]

    def to_prefix(seen: KeysValues, groups: Groups) -> _Attended:
        """The queries of all a prefix's rows are one long row, so its keys are read once for them all."""
        grouped = jnp.moveaxis(groups.gather(whole_heads(queries, seen.keys.shape)), 1, 3)
        held = ring_positions(groups.filled, seen.slots)[:, None]
        visible = held >= 0
        if attention.window is not None:
            places = groups.gather(groups.places[:, None] + first + jnp.arange(time)[None])
            visible &= held > places.reshape(len(held), -1, 1) - attention.window
        joined = hint("heads", whole_heads(grouped.reshape(*grouped.shape[:3], -1, grouped.shape[5])))
        return jax.tree.map(
            lambda x: groups.scatter(
                jnp.moveaxis(whole_heads(x, seen.keys.shape).reshape(*grouped.shape[:5], -1), 3, 1)
            ),
            _attend(joined, [seen], visible, attention.scale, cap, True),
        )

    if not shared:
        return own.mean.astype(queries.dtype)
    parts = [own, *(to_prefix(*each) for each in shared)]
    total = functools.reduce(jnp.logaddexp, (part.log_total for part in parts))
    weighted = (part.mean * jnp.exp(part.log_total - total) for part in parts)
    return functools.reduce(jnp.add, weighted).astype(queries.dtype)


def _on_front(
    attend: Callable[[KeysValues], Tree],
    seen: KeysValues,
    filled: Int[Array, ""],
    time: int,
    negligible_bytes: int,
) -> Tree:
    """Attends to the first slots of the cache: the shortest of a few lengths that covers the `filled` ones.

    Each length is a branch to compile, so none is made to save fewer than `negligible_bytes`. An accelerator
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

    if time >= _LONG_PASS:
        return choose()
    return lax.platform_dependent(cpu=choose, default=functools.partial(over, seen.slots))


def _attend(
    queries: Float[Array, "batch kv_heads group time head_width"],
    parts: list[KeysValues],
    visible: Bool[Array, "#batch #time slots"],
    scale: float,
    cap: float | None,
    is_partial: bool = False,
) -> _Attended:
    """The query heads that share keys and values are rows of one product, so nothing is repeated."""
    scores = capped(jnp.concatenate([_scores(queries, part.keys) for part in parts], axis=-1) * scale, cap)
    # A finite floor, because padding may see nothing, and a row of -inf would give NaN.
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    peak = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    # XLA makes one kernel of a softmax, unless its total is wanted too. Then dividing later saves a pass.
    before, after = (1, total) if is_partial else (total, 1)
    shares = (weights / before).astype(parts[0].values.dtype)
    each = jnp.split(shares, [part.slots for part in parts[:-1]], axis=-1)
    sums = (contract("bkgts,bksh->bkgth", own, part.values) for own, part in zip(each, parts, strict=True))
    return _Attended(functools.reduce(jnp.add, sums) / after, peak + jnp.log(total))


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
