"""Enforces `uniqueItems` on the device, by comparing an item's number with those of the earlier items.

`HostItems` says what the arrays mean, and `lowering/items.py` how an item gets its number. The numbers wrap
around at 32 bits.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Integer

from jfsm._sizes import round_up
from jfsm.tokens.host_frames import ENDS_ARRAY, ENDS_ITEM, FAR, HEAD, HostItems
from jfsm.tokens.layouts.layout import padded

_MIN_PROGRAMS, _MIN_STEPS = 1024, 2


class Items(NamedTuple):
    length: Int[Array, "*batch"]
    number: Int[Array, "*batch"]  # of the item so far
    earlier: Int[Array, "*batch capacity"]


class _AfterSteps(NamedTuple):
    """What the steps of some moves lead to."""

    is_allowed: Bool[Array, "batch n"]
    length: Int[Array, "batch n"]
    number: Int[Array, "batch n"]
    # For each step, the number of the item that it ends, and that item's index in the array or -1.
    added: list[tuple[Int[Array, "batch n"], Int[Array, "batch n"]]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ItemRules:
    program: Int[Array, "states"]
    tail: Int[Array, "states"]
    detour: Int[Array, "states"]
    steps: Int[Array, "programs steps 4"]
    token_hash: Int[Array, "2 vocab"]
    sizes: Int[Array, "2"]  # the programs and steps without padding
    capacity: int = dataclasses.field(metadata={"static": True})
    tests_tokens: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_host(cls, host: HostItems, states: int) -> "ItemRules":
        """Pads the host's arrays. The leaves are still NumPy arrays."""
        (capacity, tests_tokens), programs, steps = (
            host.item_bounds.tolist(),
            len(host.steps),
            host.steps.shape[1] // 4,
        )
        rows = np.pad(
            host.steps.reshape(programs, steps, 4), ((0, 0), (0, max(_MIN_STEPS - steps, 0)), (0, 0))
        )
        return cls(
            program=padded(host.program, states, np.int32),
            tail=padded(host.tail, states, np.int32),
            detour=padded(host.detour, states, np.int32),
            steps=padded(rows, round_up(programs, _MIN_PROGRAMS), np.int32),
            token_hash=padded(host.token_hash.T, 2, np.int32),
            sizes=padded(np.array([programs, steps]), 2, np.int32),
            capacity=capacity,
            tests_tokens=bool(tests_tokens),
        )

    def to_host(self, states: int) -> HostItems:
        """Undoes `from_host`. The leaves must be NumPy arrays."""
        programs, steps = self.sizes.tolist()
        own: Any = self
        return HostItems(
            program=own.program[:states],
            tail=own.tail[:states],
            detour=own.detour[:states],
            steps=own.steps[:programs, :steps].reshape(programs, -1),
            token_hash=own.token_hash.T,
            item_bounds=np.array([self.capacity, self.tests_tokens]),
        )

    def mask(
        self,
        items: Items,
        states: Int[Array, "batch"],
        moves: Int[Array, "batch columns 2"],
        distance: Int[Array, "batch columns"],
        within: Integer[Array, "batch"] | None,
        spread: Callable[[Array], Array],
    ) -> Bool[Array, "batch vocab"]:
        """Returns the tokens that can still lead to a match without repeating an item.

        Each column of the table runs the programs of its `moves`. `spread` gives each token the value of its
        column.
        """

        run = self._run(items, items.number[:, None], moves)
        is_allowed = run.is_allowed & (distance < FAR)
        allowed = spread(is_allowed)
        if self.tests_tokens:
            factor, term, _, _ = jnp.moveaxis(self.steps[self.program[moves[..., 0]], 0], 2, 0)
            tail = spread(jnp.where(self._is_whole(states, moves), self.tail[moves[..., 0]], 0))
            hashed = items.number[:, None] * self.token_hash[None, 0] + self.token_hash[None, 1]
            allowed &= _is_free(items, hashed * spread(factor + 1) + spread(term), tail)
        if within is None:
            return allowed
        fits = allowed & spread(distance + run.length * self.detour[states][:, None] < within[:, None])
        # If no token fits the budget with tokens to spare for detours, the row takes the shortest way to this
        # item's end that the earlier items leave open.
        stays = (run.length == items.length[:, None]) & (distance < within[:, None])
        distance = jnp.where(allowed, spread(jnp.where(stays, distance, FAR)), FAR)
        nearest = (distance == distance.min(axis=1, keepdims=True)) & (distance < FAR)
        return jnp.where(fits.any(axis=1, keepdims=True), fits, nearest)

    def advance(
        self,
        items: Items,
        states: Int[Array, "batch"],
        tokens: Int[Array, "batch"],
        moves: Int[Array, "batch 1 2"],
    ) -> tuple[Bool[Array, "batch"], Items]:
        """Whether each token is allowed, and the items after it."""
        is_whole, (factor, term) = self._is_whole(states, moves), self.token_hash[:, tokens, None]
        number = jnp.where(is_whole, items.number[:, None] * factor + term, items.number[:, None])
        run, earlier = self._run(items, number, moves), items.earlier
        for added, place in run.added:
            earlier = jnp.where(jnp.arange(earlier.shape[1], dtype=jnp.int32)[None] == place, added, earlier)
        is_allowed = run.is_allowed & _is_free(
            items, run.number, jnp.where(is_whole, self.tail[moves[..., 0]], 0)
        )
        is_allowed &= run.length <= earlier.shape[1]
        return is_allowed[:, 0], Items(run.length[:, 0], run.number[:, 0], earlier)

    def _is_whole(
        self, states: Int[Array, "batch"], moves: Int[Array, "batch n 2"]
    ) -> Bool[Array, "batch n"]:
        program = self.program[moves[..., 0]]
        return (self.tail[states] == HEAD)[:, None] & ((program == 0) | (self.steps[program, 0, 2] == HEAD))

    def _run(
        self, items: Items, number: Int[Array, "batch #n"], moves: Int[Array, "batch n 2"]
    ) -> _AfterSteps:
        steps = self.steps[self.program[moves]].reshape(*moves.shape[:2], -1, 4)
        is_allowed = is_same_array = jnp.ones(moves.shape[:2], bool)
        count, added = items.length[:, None], list[tuple[Array, Array]]()
        for factor, term, tail, end in jnp.moveaxis(steps, (2, 3), (0, 1)):
            number = number * (factor + 1) + term
            taken: Array | int = sum((place >= 0) & _is_among(own, number, tail) for own, place in added)
            # The steps after a pop are those of an array that has only just begun.
            taken += is_same_array * _taken(items, number, tail) if len(added) < self.steps.shape[1] else 0
            is_allowed &= (tail <= 0) | (taken < tail)
            added = [(own, jnp.where(end == ENDS_ARRAY, -1, place)) for own, place in added]
            added.append((number, jnp.where(end == ENDS_ITEM, count, -1)))
            count = jnp.where(end == ENDS_ARRAY, 0, count + (end == ENDS_ITEM))
            number, is_same_array = jnp.where(end > 0, 0, number), is_same_array & (end != ENDS_ARRAY)
        return _AfterSteps(is_allowed, count, number, added)


def _is_free(
    items: Items, first: Int[Array, "batch n"], size: Int[Array, "batch n"]
) -> Bool[Array, "batch n"]:
    return (size <= 0) | (_taken(items, first, size) < size)


def _taken(items: Items, first: Int[Array, "batch n"], size: Int[Array, "batch n"]) -> Int[Array, "batch n"]:
    """How many of the `size` numbers from `first` on are those of earlier items."""
    is_item = jnp.arange(items.earlier.shape[1], dtype=jnp.int32)[None] < items.length[:, None]
    found = is_item[:, None] & _is_among(items.earlier[:, None], first[..., None], size[..., None])
    return found.sum(axis=2, dtype=jnp.int32)


def _is_among(numbers: Array, first: Array, size: Array) -> Array:
    return (numbers - first).astype(jnp.uint32) < size.astype(jnp.uint32)
