"""Attention as tokamax's kernel, which never stores its scores and skips the slots that no query sees."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import backend
from jaxtyping import Array, Float

from jfsm.models.kernels import library
from jfsm.models.partial_attention import FLOOR, Attended, Span, joined
from jfsm.models.sharding import by_heads, has_whole_heads

_TILE = 128  # One block of the kernel takes this many queries, and this many slots at a time.
LONG_PASS = 32  # tokens of each row. Beside so many, a copy of the cache or a wait for the host is small.
_HEAD_WIDTHS = (64, 128, 256)
_MOST_PIECES = 16

_KeysValues: TypeAlias = tuple[Float[Array, "batch kv_heads slots head_width"], ...]
_Scoring: TypeAlias = tuple[float, float | None]  # the scale of the scores, and their cap
_Mask: TypeAlias = dict[str, Array | None]  # the fields of tokamax's `Mask`, or none for a causal one


def takes(
    queries: Float[Array, "batch kv_heads group time head_width"],
    keys: Float[Array, "sequences kv_heads slots head_width"],
    is_causal: bool,
) -> bool:
    (*_, time, width), chip = queries.shape, library.chip()
    if not chip or width not in _HEAD_WIDTHS or width != keys.shape[-1] or not has_whole_heads(keys.shape):
        return False
    is_tiled = keys.shape[2] % _TILE == 0
    if chip == "tpu":  # Its kernel takes no range of slots.
        return is_causal and is_tiled and queries.dtype == jnp.bfloat16 and width >= _TILE
    # The kernel pads other lengths, which copies the cache.
    return (is_tiled or time >= LONG_PASS) and queries.dtype in (jnp.bfloat16, jnp.float16)


def padding(time: int) -> int:
    """For whole rows. The kernel would pad them in every layer, and a gradient would keep both forms."""
    return -time % (_TILE if time >= 8 * _TILE else 8) if library.chip() else 0


def attend_causally(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: _KeysValues,
    scale: float,
    cap: float | None,
) -> Float[Array, "batch kv_heads group time head_width"]:
    def by_tokens(queries: Array, seen: _KeysValues) -> Array:
        """The result lies as the next product takes it, so a gradient keeps one array for both."""
        batch, _, _, time, width = queries.shape
        heads = (x.reshape(batch, -1, time, width).swapaxes(1, 2) for x in (queries, *seen))
        return _kernel((scale, cap), *heads, {})[0].swapaxes(1, 2).reshape(queries.shape)

    return by_heads(by_tokens, queries.shape, queries, seen)


def attend(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: _KeysValues,
    spans: Sequence[Span],
    scale: float,
    cap: float | None,
) -> Attended:
    """Over the slots of all the spans, which must not overlap."""
    for_heads = jax.tree.map(lambda x: jnp.broadcast_to(x[:, None], (*queries.shape[:2], x.shape[1])), spans)
    within = functools.partial(_in_pieces, (scale, cap))
    return joined([by_heads(within, seen[0].shape, queries, seen, span) for span in for_heads])


def _in_pieces(scoring: _Scoring, queries: Array, seen: _KeysValues, span: Span) -> Attended:
    """Lays one device's arrays out as the kernel takes them: [sequences, rows or slots, heads, head_width].

    Each key-value head is a sequence of its own, so the cache is read as it lies. A block of the kernel reads
    its slots one tile after another, so when there are too few blocks for the card, those are cut in pieces.
    """
    (batch, kv_heads, group, time, width), slots = queries.shape, seen[0].shape[2]
    folds = time < _TILE  # The heads of a group then fill one tile, not one each.
    rows, heads = (time * group, 1) if folds else (time, group)
    # The kernel reads a whole tile of the queries' ranges, even past the end of their array.
    spare = -rows % _TILE if any(x.shape[2] > 1 for x in jax.tree.leaves(span)) else 0
    pieces = _pieces(batch * kv_heads * heads, rows + spare, slots)
    sequences, size = batch * kv_heads * pieces, slots // pieces
    token_of_row = np.arange(rows + spare).clip(max=rows - 1) // (group if folds else 1)

    def in_pieces(bound: Array | None) -> Array | None:
        if bound is None:
            return None
        starts = jnp.arange(0, slots, size, dtype=jnp.int32)[None, None, :, None]
        for_rows = bound if bound.shape[2] == 1 else bound[:, :, token_of_row]
        return (for_rows[:, :, None] - starts).clip(0, size).reshape(sequences, 1, -1)

    mask = {"k_start": in_pieces(span.first), "k_end": in_pieces(span.end)}
    by_time = queries.swapaxes(2, 3).reshape(-1, rows, heads, width).repeat(pieces, axis=0)
    padded = jnp.pad(by_time, ((0, 0), (0, spare), (0, 0), (0, 0)))
    found = _kernel(scoring, padded, *(x.reshape(sequences, size, 1, width) for x in seen), mask)
    mean, peak, total = (
        x[:, :rows].reshape(batch, kv_heads, pieces, time, group, -1).swapaxes(3, 4) for x in found
    )
    # A query that sees nothing comes with -inf and 0.
    parts = mean, lax.stop_gradient(peak.clip(min=FLOOR)), jnp.where(total > 0, total, 1)
    return joined([Attended(*(x[:, :, n] for x in parts)) for n in range(pieces)])


def _pieces(heads: int, rows: int, slots: int) -> int:
    """As many as give each core of the card a block. Each copies the queries, so it must be far longer."""
    blocks, shortest = heads * -(-rows // _TILE), max(2 * _TILE, 4 * min(rows, _TILE))
    most = min(backend.get_default_device().core_count // blocks, slots // shortest, _MOST_PIECES)
    return next((count for count in range(most, 1, -1) if slots % (count * _TILE) == 0), 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kernel(scoring: _Scoring, queries: Array, keys: Array, values: Array, mask: _Mask) -> tuple[Array, ...]:
    """The mean, the peak and the total. A TPU's total is a logarithm, but nothing is joined there."""
    return _forward(scoring, queries, keys, values, mask)[0]


def _forward(scoring: _Scoring, queries: Array, keys: Array, values: Array, mask: _Mask) -> tuple[Any, Any]:
    with library.calling():
        mean, residuals = _op()(queries, keys, values, **_options(scoring, mask), return_residuals=True)
    return (mean, *(x.mT[..., None] for x in residuals)), (queries, keys, values, mask, mean, residuals)


def _backward(
    scoring: _Scoring, saved: Any, cotangents: tuple[Array, ...]
) -> tuple[Array, Array, Array, None]:
    """A score's gradient is its share times `d_mean · (value - mean) + d_total * total`.

    tokamax leaves out the last term, so it gets a mean that is moved along `d_mean` by just that much.
    `joined` scales both cotangents by the same weight, so `d_mean` is 0 only where both are.
    """
    (*inputs, mask, mean, residuals), (d_mean, _, d_total) = saved, cotangents
    if mask:  # Causal attention is never joined to another part.
        direction, left_out = d_mean.astype(jnp.float32), d_total * residuals[1].mT[..., None]
        squared = jnp.square(direction).sum(-1, keepdims=True)
        mean = mean.astype(jnp.float32) - direction * jnp.where(squared > 0, left_out / squared, 0)
    with library.calling():
        options = _op().bind(*inputs, **_options(scoring, mask)).kwargs
        found = _op().vjp(residuals, mean, d_mean, *inputs, **options)
    return found["q"], found["k"], found["v"], None


_kernel.defvjp(_forward, _backward)


def _options(scoring: _Scoring, mask: _Mask) -> dict[str, Any]:
    from tokamax._src.ops.attention.base import Mask

    return {
        "logits_scale": scoring[0],
        "logits_soft_cap": scoring[1],
        "mask": Mask(**mask, is_causal=not mask),
    }


def _op() -> Any:
    from tokamax._src.ops.attention.api import IMPLEMENTATIONS

    return IMPLEMENTATIONS["mosaic_tpu" if library.is_tpu() else "mosaic_gpu"]
