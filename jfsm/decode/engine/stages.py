"""A cache that starts short, and grows between passes.

To skip the empty part of a cache, a pass would have to branch, which makes an accelerator wait for the host,
or to slice it, which XLA does by copying. So a loop is a few loops in a row, and each has a longer cache.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from jfsm.decode.engine.request import Sizes
from jfsm.decode.model import Model, Prompts, cursors_of


def holds_a_pass(sizes: Sizes, prompts: Prompts, written: Int[Array, ""] | int) -> Bool[Array, ""] | bool:
    """Whether this stage's cache holds another pass, when no row has more than `written` new tokens."""
    return not sizes.stages or prompts.tokens.shape[1] + written + sizes.drafting.tokens <= sizes.stages[0]


def grown_cache(params: Model, sizes: Sizes, prompts: Prompts, cache: PyTree, rows: int) -> PyTree:
    """The cache of an earlier stage, with the length of this one."""
    cursors = cursors_of(params)
    assert cursors is not None
    return cursors.put(cursors.new_cache(rows, sizes.stage_length(prompts)), jnp.arange(rows), cache)
