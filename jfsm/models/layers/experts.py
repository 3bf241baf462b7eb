"""Runs each token through the experts that it chose, and through no others.

Tokens are sorted by expert, and none is dropped. A kernel takes each expert's run of them as it is. The plain
form pads the runs to tiles of one size, so that its shapes are fixed.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm.models.kernels import ragged
from jfsm.models.kernels.library import Chip, in_place_of
from jfsm.models.layers.products import linear
from jfsm.models.weights import Part, operand_dtype

_FEW_PAIRS = 4  # for each expert. With no more, an accelerator reads an expert again for each of its tokens.
_TALLEST_TILE = 256
_GATHERED_BYTES = 1 << 29  # of experts, which an accelerator copies out to run many tiles at once


def mix_experts(
    chip: Chip | None,
    activate: Callable[[Array], Array],
    up: Part,
    down: Part,
    first: Int[Array, ""] | int,
    x: Float[Array, "batch time width"],
    chosen: Int[Array, "batch time chosen"],
    shares: Float[Array, "batch time chosen"],
) -> Float[Array, "batch time width"]:
    """What the experts that are here add to each token. They are those from the `first` on.

    `down` has no bias. On a mesh, several shards may hold a part of one expert, and each would add it.
    """
    count = len(up["weight"])
    is_here = (first <= chosen) & (chosen < first + count)
    own = jnp.where(is_here, chosen - first, count).reshape(-1, chosen.shape[2])
    outputs = _apply(chip, activate, up, down, x.reshape(len(own), -1), own).reshape(*chosen.shape, -1)
    return (jnp.where(is_here[..., None], outputs, 0) * shares[..., None]).sum(2)


def _apply(
    chip: Chip | None,
    activate: Callable[[Array], Array],
    up: Part,
    down: Part,
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens chosen"],
) -> Float[Array, "tokens chosen width"]:
    """An index past the last expert gives any outputs."""
    count = len(up["weight"])

    def expert(index: Int[Array, ""], rows: Array, product: Callable[[Part, Array], Array] = linear) -> Array:
        first, second = jax.tree.map(
            lambda array: lax.dynamic_index_in_dim(array, index, 0, False), (up, down)
        )
        return product(second, activate(product(first, rows[None])))[0]

    def tile_by_tile(experts: Array, tiles: Array, used: Array) -> Array:
        def run(tile: tuple[Array, Array, Array]) -> Array:
            return lax.cond(tile[2], expert, lambda _, rows: rows, *tile[:2])

        return lax.map(jax.checkpoint(run), (experts, tiles, used))

    def many_tiles_at_once(experts: Array, tiles: Array, _: Array) -> Array:
        each = (up["weight"].nbytes + down["weight"].nbytes) // count
        run = jax.checkpoint(lambda tile: expert(*tile))
        return lax.map(run, (experts, tiles), batch_size=max(_GATHERED_BYTES // each, 1))

    def in_runs() -> Array:
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=count)
        hidden = ragged.product(up["weight"], x[order // chosen.shape[1]], sizes)
        if "bias" in up:
            hidden += up["bias"].astype(jnp.float32).at[chosen.ravel()[order]].get(mode="clip")
        hidden = activate(hidden[None])[0]
        places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
        return ragged.product(down["weight"], hidden, sizes)[places.reshape(chosen.shape)]

    def on_accelerator(in_bulk: Callable[[], Array], few_pairs: int) -> Array:
        if chosen.size > few_pairs:
            return in_bulk()
        one = functools.partial(expert, product=_sums_of_products)
        pair_by_pair = jax.vmap(jax.vmap(one, (0, None)))(chosen, x[:, None])[:, :, 0]
        # The gradient of these would store a float32 copy of an expert for each pair.
        return _unless_differentiated(pair_by_pair, in_bulk())

    def plain() -> Array:
        on_cpu, elsewhere = (
            functools.partial(_in_tiles, run, x, chosen, count) for run in (tile_by_tile, many_tiles_at_once)
        )
        return lax.platform_dependent(
            cpu=on_cpu, default=lambda: on_accelerator(elsewhere, _FEW_PAIRS * count)
        )

    if not (ragged.takes(chip, up) and ragged.takes(chip, down)):
        return plain()
    # The kernel reads every expert, chosen or not.
    return in_place_of(plain, lambda: on_accelerator(in_runs, count))


@jax.custom_jvp
def _unless_differentiated(value: Array, _equal: Array) -> Array:
    """Gives `value`, but under a derivative, its equal. XLA drops the work for the one that is not used."""
    return value


_unless_differentiated.defjvp(lambda values, tangents: (values[1], tangents[1]))


def _in_tiles(
    run: Callable[[Array, Array, Array], Array],
    x: Float[Array, "tokens width"],
    chosen: Int[Array, "tokens chosen"],
    count: int,
) -> Float[Array, "tokens chosen width"]:
    """`run` takes each tile's expert, its rows, and whether it has any."""
    experts, pairs = chosen.ravel(), chosen.size
    height = min(1 << (pairs // count).bit_length(), _TALLEST_TILE, len(x))
    most = min(pairs, (pairs + count * (height - 1)) // height)  # Each expert may leave one tile part empty.
    order = jnp.argsort(experts)
    loads = jnp.bincount(experts, length=count)
    needed = -(-loads // height)
    ends = jnp.cumsum(needed)
    shift = (ends - needed) * height - (jnp.cumsum(loads) - loads)
    shift = jnp.append(shift, most * height)  # Tokens for an expert that is not here get no place.
    places = jnp.zeros(pairs, int).at[order].set(jnp.arange(pairs) + shift[experts[order]])
    tokens = jnp.zeros(most * height, int).at[places].set(jnp.arange(pairs) // chosen.shape[1], mode="drop")
    owners = (ends[None] <= jnp.arange(most)[:, None]).sum(1)
    outputs = run(jnp.minimum(owners, count - 1), x[tokens.reshape(most, height)], owners < count)
    return outputs.reshape(most * height, -1)[places.reshape(chosen.shape)]


def _sums_of_products(part: Part, x: Float[Array, "1 1 inputs"]) -> Float[Array, "1 1 outputs"]:
    """A matrix product would first copy the expert out. This fuses with the gather, and reads it in place."""
    y = (part["weight"].astype(jnp.float32) * x[0].astype(operand_dtype(part)).astype(jnp.float32)).sum(1)
    y = y * part["scale"].astype(jnp.float32) if "scale" in part else y
    return (y + part["bias"].astype(jnp.float32) if "bias" in part else y)[None, None]
