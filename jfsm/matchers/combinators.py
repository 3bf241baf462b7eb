"""Matchers made of matchers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jfsm._trees import where_rows
from jfsm.matchers.matcher import Matcher, Status
from jfsm.tokens import UNREACHABLE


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

    def take(self, prompts: Int[np.ndarray, "prompts"]) -> "Together":
        return Together(tuple(part.take(prompts) for part in self.parts))


class Then(NamedTuple):
    """`first` has a row up to its first match, and `second` has it from the next token on."""

    first: Matcher
    second: Matcher

    def init(self, prompts: int) -> PyTree:
        return self.first.init(prompts), self.second.init(prompts)

    def allowed(
        self, state: PyTree, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"] | None:
        first, second = state
        spare = None if tokens_left is None else tokens_left - self.second.status(second).distance
        masks = self.first.allowed(first, spare), self.second.allowed(second, tokens_left)
        if all(mask is None for mask in masks):
            return None
        before, after = (True if mask is None else mask for mask in masks)
        return jnp.where(self._is_in_first(state)[:, None], before, after)

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        (first, second), in_first = state, self._is_in_first(state)
        return (
            where_rows(in_first, self.first.advance(first, tokens), first),
            where_rows(in_first, second, self.second.advance(second, tokens)),
        )

    def status(self, state: PyTree) -> Status:
        first, second = self.first.status(state[0]), self.second.status(state[1])
        return second._replace(
            distance=first.distance + jnp.minimum(second.distance, UNREACHABLE - first.distance),
            exhausted=first.matched & second.exhausted,
            item=jnp.where(first.matched, second.item, Status().item),
            tag=jnp.where(first.matched, second.tag, ~first.tag),
            text_start=first.text_start + second.text_start,
            marker_bytes=first.marker_bytes + second.marker_bytes,
        )

    def take(self, prompts: Int[np.ndarray, "prompts"]) -> "Then":
        return Then(self.first.take(prompts), self.second.take(prompts))

    def _is_in_first(self, state: PyTree) -> Bool[Array, "batch"]:
        return jnp.asarray(~self.first.status(state[0]).matched)


class EachPrompt(NamedTuple):
    """A matcher for each prompt, all of one kind: for traced tables, which the host cannot stack."""

    parts: tuple[Matcher, ...]

    def init(self, prompts: int) -> PyTree:
        return self._each(lambda part: part.init(1))

    def allowed(
        self, state: PyTree, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"] | None:
        return self._each(lambda part, *own: part.allowed(*own), state, tokens_left)

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        return self._each(lambda part, *own: part.advance(*own), state, tokens)

    def status(self, state: PyTree) -> Status:
        rows = len(jax.tree.leaves(state)[0]) // len(self.parts)
        return self._each(lambda part, own: part.status(own).for_rows(rows), state)

    def take(self, prompts: Int[np.ndarray, "prompts"]) -> "EachPrompt":
        return EachPrompt(tuple(self.parts[prompt] for prompt in prompts))

    def _each(self, method: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Calls every part on its own rows of the arguments, and joins the results."""
        leaves, structure = jax.tree.flatten(arguments)
        shares = [jnp.split(leaf, len(self.parts)) for leaf in leaves]
        results = [
            method(part, *jax.tree.unflatten(structure, [share[index] for share in shares]))
            for index, part in enumerate(self.parts)
        ]
        return jax.tree.map(lambda *rows: jnp.concatenate(rows), *results)
