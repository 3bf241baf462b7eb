"""Matchers that run side by side."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jfsm.matchers.matcher import Matcher, Status


class Together(NamedTuple):
    """All the parts see every token, and all must allow it.

    The distance is the greatest of theirs, which is exact while only one of them masks.
    """

    parts: tuple[Matcher, ...]

    def init(self, prompts: int) -> PyTree:
        return tuple(part.init(prompts) for part in self.parts)

    def allowed(
        self, state: PyTree, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"] | None:
        masks = (part.allowed(own, tokens_left) for part, own in zip(self.parts, state, strict=True))
        given = [mask for mask in masks if mask is not None]
        return functools.reduce(jnp.logical_and, given) if given else None

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        return tuple(part.advance(own, tokens) for part, own in zip(self.parts, state, strict=True))

    def status(self, state: PyTree) -> Status:
        def greatest(default: Any, *values: Any) -> Any:
            given = [value for value in values if value is not default]
            return functools.reduce(jnp.maximum, given) if given else default

        statuses = (part.status(own) for part, own in zip(self.parts, state, strict=True))
        return Status(*map(greatest, Status(), *statuses))

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Together":
        return Together(tuple(part.take(prompts) for part in self.parts))


class EachPrompt(NamedTuple):
    """A matcher for each prompt, all of one kind: for traced tables, which the host cannot stack."""

    parts: tuple[Matcher, ...]
    picks: Int[Array | np.ndarray, "prompts"] | None = None  # each prompt's part, if they are not in order

    def init(self, prompts: int) -> PyTree:
        return self._each(lambda part: part.init(1 if self.picks is None else prompts))

    def allowed(
        self, state: PyTree, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"] | None:
        return self._each(lambda part, *own: part.allowed(*own), state, tokens_left)

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        return self._each(lambda part, *own: part.advance(*own), state, tokens)

    def status(self, state: PyTree) -> Status:
        rows = len(jax.tree.leaves(state)[0]) // (len(self.parts) if self.picks is None else 1)
        return self._each(lambda part, own: part.status(own).for_rows(rows), state)

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "EachPrompt":
        return EachPrompt(self.parts, prompts if self.picks is None else self.picks[prompts])

    def _each(self, method: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Calls every part on its own rows of the arguments, and joins the results."""
        if self.picks is not None:  # No part's rows are known, so each is given them all.
            everywhere = [method(part, *arguments) for part in self.parts]
            return jax.tree.map(self._picked, *everywhere)
        leaves, structure = jax.tree.flatten(arguments)
        shares = [jnp.split(leaf, len(self.parts)) for leaf in leaves]
        results = [
            method(part, *jax.tree.unflatten(structure, [share[index] for share in shares]))
            for index, part in enumerate(self.parts)
        ]
        return jax.tree.map(lambda *rows: jnp.concatenate(rows), *results)

    def _picked(self, *results: Array) -> Array:
        assert self.picks is not None
        rows = len(results[0])
        return jnp.stack(results)[jnp.repeat(self.picks, rows // len(self.picks)), jnp.arange(rows)]
