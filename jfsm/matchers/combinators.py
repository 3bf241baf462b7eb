"""Combines matchers that run side by side: all of them on every row, or one for each prompt."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jfsm.matchers.matcher import Matcher, Status


class Together(NamedTuple):
    """Gives every token to all the parts, and allows a token only if all of them do.

    Each field of the status is the greatest among the parts. The distance is therefore exact only while at
    most one part masks tokens.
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
    """Runs a separate matcher for each prompt. All the matchers must be of one kind.

    A list of tables is normally stacked into one on the host. This class serves traced tables, which the host
    cannot read.
    """

    parts: tuple[Matcher, ...]
    # The index of each prompt's part, or None if prompt i has part i.
    picks: Int[Array | np.ndarray, "prompts"] | None = None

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
        if self.picks is not None:  # The picks may be traced, so every part runs on all the rows.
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
        """Takes each row's value from the result of that row's own part."""
        assert self.picks is not None
        rows = len(results[0])
        return jnp.stack(results)[jnp.repeat(self.picks, rows // len(self.picks)), jnp.arange(rows)]
