"""What beams and particles share: each prompt has several rows, which take one another's places."""

import dataclasses
from collections.abc import Callable
from typing import Protocol, Self, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import where_rows
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import Rows, as_generation, first_rows
from jfsm.decode.engine.stages import grown_cache, holds_a_pass
from jfsm.decode.model import Model, cursors_of, take_rows
from jfsm.decode.results.generation import Finish, Generation
from jfsm.tokens import NO_ITEM


class _HasCache(Protocol):
    @property
    def step(self) -> Int[Array, ""]: ...

    @property
    def cache(self) -> PyTree: ...

    def _replace(self, *, cache: PyTree) -> Self: ...


Carry = TypeVar("Carry", bound=_HasCache)


def reordered(
    params: Model, sizes: Sizes, cache: PyTree, rows: Int[Array, "rows"], count: Int[Array, ""]
) -> PyTree:
    """The cache of these rows. Each has the prompt of the one that it replaces, and `count` more tokens."""
    cursors = cursors_of(params)
    if cursors is None or cursors.reorder is None:
        return take_rows(params, cache, rows)
    return cursors.reorder(cache, rows, count, sizes.capacity)


def through_stages(
    params: Model,
    request: Request,
    sizes: Sizes,
    carry: Carry,
    run: Callable[[Callable[[Carry], Bool[Array, ""] | bool], Carry], Carry],
) -> Carry:
    """Calls `run(fits, carry)` for each length of the cache. It must return once the carry no longer fits."""
    carry = run(lambda carry: holds_a_pass(sizes, request.prompts, carry.step), carry)
    if not sizes.stages:
        return carry
    later, rows = sizes.next_stage(), len(request.prompts.tokens) * (sizes.samples or 1)
    cache = grown_cache(params, later, request.prompts, carry.cache, rows)
    return through_stages(params, request, later, carry._replace(cache=cache), run)


def with_scores(request: Request, sizes: Sizes, rows: Rows, scores: Float[Array, "rows"]) -> Generation:
    """A row whose score is -inf is an empty slot."""
    filled, blank = scores > -jnp.inf, first_rows(request, sizes)
    blank = blank._replace(finish=jnp.full_like(blank.finish, Finish.ERROR))
    results = as_generation(request.rules, where_rows(filled, rows, blank))
    item = jnp.where(filled, results.item, NO_ITEM)
    return dataclasses.replace(results, matched=results.matched & filled, item=item, scores=scores)
