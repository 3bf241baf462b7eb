"""The counter and the keys of each frame, on the device. `HostRegisters` says what the arrays mean."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jfsm._sizes import round_up
from jfsm.tokens.host_frames import FAR, HostRegisters
from jfsm.tokens.host_table import DEAD
from jfsm.tokens.layouts.layout import rows_at, side_by_side

_SPEND, _CREDIT, _NEED, _FLIP, _CANDIDATES, _PLAN, _THEN, _KEY_TOKENS, _KEY_LEVELS = range(9)
_MIN_WORDS, _STATES_PER_SET, _MOST_UNROLLED = 2, 2, 4


class RegisterValues(NamedTuple):
    """The registers of one frame."""

    budget: Int[Array, "*rows"]
    owed: Int[Array, "*rows"]
    keys: Int[Array, "*rows words"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Registers:
    by_state: Int[Array, "states 9"]
    key_sets: Int[Array, "sets words"]

    @classmethod
    def from_host(cls, host: HostRegisters, states: int) -> "Registers":
        """Pads and packs the host's arrays. The leaves are still NumPy arrays."""
        by_state = [host.spend, host.credit, host.need, host.flip, host.candidates, host.plan, host.then]
        sets, words = host.key_sets.shape
        key_sets: Any = np.zeros(
            (round_up(sets, states // _STATES_PER_SET), round_up(words, _MIN_WORDS)), np.int32
        )
        key_sets[:sets, :words] = host.key_sets
        return cls(side_by_side([*by_state, host.key_tokens, host.key_levels], states), key_sets)

    def of_frames(self, host: HostRegisters) -> list[Any]:
        """Returns the registers with which each frame is pushed, as a list of blocks of columns."""
        return [
            host.budget,
            host.owed,
            host.keys,
            np.zeros((len(host.keys), self.key_sets.shape[1] - host.keys.shape[1]), np.int32),
        ]

    def to_host(self, states: int, of_frames: Int[np.ndarray, "frames registers"]) -> HostRegisters:
        """Undoes `from_host`. The leaves must be NumPy arrays."""
        own: Any = self.by_state[:states].T
        return HostRegisters(
            *own[[_THEN, _SPEND, _CREDIT, _NEED, _FLIP, _CANDIDATES, _PLAN, _KEY_TOKENS, _KEY_LEVELS]],
            key_sets=np.asarray(self.key_sets)[: own[[_NEED, _FLIP, _CANDIDATES]].max() + 1],
            budget=of_frames[:, 0],
            owed=of_frames[:, 1],
            keys=of_frames[:, 2:],
        )  # type: ignore[misc]

    def then(self, states: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
        return rows_at(self.by_state, states)[..., _THEN]

    def to_key_start(self, states: Int[Array, "*rows"]) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
        """Returns the tokens from each state to the start of a key, and the stack levels that they need."""
        own = rows_at(self.by_state, states)
        return own[..., _KEY_TOKENS], own[..., _KEY_LEVELS]

    def lets_pop(self, states: Int[Array, "*rows"], held: RegisterValues) -> Bool[Array, "*rows"]:
        own = rows_at(self.by_state, states)
        return self._allows(own, held) & (own[..., _CREDIT] == held.owed)

    def updated(
        self, states: Int[Array, "*rows"], held: RegisterValues
    ) -> tuple[Bool[Array, "*rows"], RegisterValues]:
        """Whether each state's effect is allowed, and the registers after it."""
        own = rows_at(self.by_state, states)
        keys = held.keys ^ rows_at(self.key_sets, own[..., _FLIP])
        return self._allows(own, held), RegisterValues(
            held.budget - own[..., _SPEND], held.owed - own[..., _CREDIT], keys
        )

    def ways(
        self, states: Int[Array, "*rows"], held: RegisterValues, is_in_key: bool
    ) -> list[tuple[Int[Array, "*rows"], Int[Array, "*#rows"]]]:
        """Returns the ways on from these states, each as a state that holds distances and the tokens owed.

        One way is the state itself. Inside a key, another is the plan of the first candidate key that the
        frame still allows.
        """
        own, owed = rows_at(self.by_state, states), held.owed
        if not is_in_key:
            return [(states, owed)]
        candidates = rows_at(self.key_sets, own[..., _CANDIDATES])
        left, word = candidates & held.keys, lax.broadcasted_iota(jnp.int32, candidates.shape, states.ndim)
        first = fold(jnp.minimum, jnp.where(left != 0, word, FAR))
        below = jnp.where(word <= first[..., None], (left & -left) - 1, 0)
        plan = jnp.where(
            first < FAR, own[..., _PLAN] + fold(jnp.add, lax.population_count(candidates & below)), DEAD
        )
        return [(states, owed), (plan, owed - rows_at(self.by_state, plan)[..., _CREDIT])]

    def _allows(self, own: Int[Array, "*rows 9"], held: RegisterValues) -> Bool[Array, "*rows"]:
        lacking = rows_at(self.key_sets, own[..., _NEED]) & ~held.keys
        return (own[..., _SPEND] <= held.budget) & (fold(jnp.bitwise_or, lacking) == 0)


def fold(
    combine: Callable[[Array, Array], Array], values: Shaped[Array, "*rows n"]
) -> Shaped[Array, "*rows"]:
    """Reduces the last axis. A short axis is unrolled, since a reduction would be a kernel of its own."""
    if values.shape[-1] > _MOST_UNROLLED:
        return combine.reduce(values, axis=-1)  # type: ignore[attr-defined]
    return functools.reduce(combine, (values[..., index] for index in range(values.shape[-1])))
