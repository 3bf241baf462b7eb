"""The counter and the keys of each frame, on the device. `HostRegisters` says what the arrays mean.

A frame's registers are one row of integers: its budget, the tokens that it owes, and the words of its set of keys.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jfsm._sizes import round_up
from jfsm.tokens.host_frames import FAR, HostRegisters
from jfsm.tokens.host_table import DEAD
from jfsm.tokens.layouts.layout import padded

_BY_STATE = ("then", "spend", "credit", "need", "flip", "candidates", "plan", "key_tokens", "key_levels")
_BY_FRAME = ("budget", "owed", "keys")
_MIN_WORDS, _STATES_PER_SET, _MOST_UNROLLED = 2, 2, 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Registers:
    by_state: Int[Array, "9 states"]
    by_frame: Int[Array, "3 frames"]
    key_sets: Int[Array, "sets words"]
    shape: Int[Array, "2"]  # of `key_sets`, without padding

    @classmethod
    def from_host(cls, host: HostRegisters, states: int, frames: int) -> "Registers":
        """Gives NumPy leaves."""

        def stacked(names: tuple[str, ...], size: int) -> np.ndarray:
            rows = np.zeros((len(names), size), np.int32)
            rows[:, : len(getattr(host, names[0]))] = [getattr(host, name) for name in names]
            return rows

        sets, words = host.key_sets.shape
        key_sets = np.zeros((round_up(sets, states // _STATES_PER_SET), round_up(words, _MIN_WORDS)), np.int32)
        key_sets[:sets, :words] = host.key_sets
        arrays: list = [stacked(_BY_STATE, states), stacked(_BY_FRAME, frames), key_sets]
        return cls(*arrays, padded(np.array([sets, words]), 2, np.int32))  # type: ignore[call-arg]

    def to_host(self, states: int, frames: int) -> HostRegisters:
        """For NumPy leaves."""
        sets, words = self.shape.tolist()
        return HostRegisters(*self.by_state[:, :states], self.key_sets[:sets, :words], *self.by_frame[:, :frames])  # type: ignore[call-arg]

    @property
    def width(self) -> int:
        return 2 + self.key_sets.shape[1]

    def of_frame(self, frames: Int[Array, "*rows"]) -> Int[Array, "*rows registers"]:
        budget, owed, keys = (row[frames] for row in self.by_frame)
        return jnp.concatenate([budget[..., None], owed[..., None], self.key_sets[keys]], axis=-1)

    def then(self, states: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
        return self._at("then", states)

    def to_key_start(self, states: Int[Array, "*rows"]) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
        """The tokens, and the levels that the stack needs for them."""
        return self._at("key_tokens", states), self._at("key_levels", states)

    def lets_pop(self, states: Int[Array, "*rows"], registers: Int[Array, "*#rows given"]) -> Bool[Array, "*rows"]:
        return self._allows(states, registers) & (self._at("credit", states) == registers[..., 1])

    def updated(
        self, states: Int[Array, "*rows"], registers: Int[Array, "*rows registers"]
    ) -> tuple[Bool[Array, "*rows"], Int[Array, "*rows registers"]]:
        """Whether each state's effect is allowed, and the registers after it."""
        counts = registers[..., :2] - jnp.stack([self._at("spend", states), self._at("credit", states)], axis=-1)
        keys = registers[..., 2:] ^ self.key_sets[self._at("flip", states)]
        return self._allows(states, registers), jnp.concatenate([counts, keys], axis=-1)

    def ways(
        self, states: Int[Array, "*rows"], registers: Int[Array, "*rows registers"]
    ) -> list[tuple[Int[Array, "*rows"], Int[Array, "*rows"]]]:
        """The states whose distances count, each with what the frame then owes: these, and their plans."""
        owed, candidates = registers[..., 1], self.key_sets[self._at("candidates", states)]
        left, word = candidates & registers[..., 2:], jnp.arange(candidates.shape[-1], dtype=jnp.int32)
        word = jnp.broadcast_to(word, left.shape)
        first = fold(jnp.minimum, jnp.where(left != 0, word, FAR))
        below = jnp.where(word <= first[..., None], (left & -left) - 1, 0)
        plan = self._at("plan", states) + fold(jnp.add, lax.population_count(candidates & below))
        plan = jnp.where(first < FAR, plan, DEAD)
        return [(states, owed), (plan, owed - self._at("credit", plan))]

    def _allows(self, states: Int[Array, "*rows"], registers: Int[Array, "*#rows given"]) -> Bool[Array, "*rows"]:
        lacking = self.key_sets[self._at("need", states)] & ~registers[..., 2 : self.width]
        return (self._at("spend", states) <= registers[..., 0]) & (fold(jnp.bitwise_or, lacking) == 0)

    def _at(self, name: str, states: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
        return self.by_state[_BY_STATE.index(name), states]


def fold(combine: Callable[[Array, Array], Array], values: Shaped[Array, "*rows n"]) -> Shaped[Array, "*rows"]:
    """Over the last axis. A short one is written out, since a reduction would be a kernel of its own."""
    if values.shape[-1] > _MOST_UNROLLED:
        return combine.reduce(values, axis=-1)  # type: ignore[attr-defined]
    return functools.reduce(combine, (values[..., index] for index in range(values.shape[-1])))
