"""The `fsm` argument in all its forms, as something that the loop can step through."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from jfsm._errors import Error
from jfsm._tracing import is_traced
from jfsm.tokens import TokenFSM, Vocabulary, compile, stack


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowTables:
    """A list of traced tables, which cannot be stacked on the host. Each answers for its own rows."""

    tables: tuple[TokenFSM, ...]

    def _initial(self, batch_size: int) -> Int[Array, "batch"]:
        return jnp.concatenate([table._initial(1) for table in self.tables])

    def _text_mask(
        self, states: Int[Array, "batch"], tokens_left: Int[Array, "batch"] | None = None
    ) -> Bool[Array, "batch vocab"]:
        return self._each(TokenFSM._text_mask, states, *([] if tokens_left is None else [tokens_left]))

    def _next(self, states: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return self._each(TokenFSM._next, states, tokens)

    def _distance_of(self, states: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return self._each(TokenFSM._distance_of, states)

    def _is_final(self, states: Int[Array, "batch"]) -> Bool[Array, "batch"]:
        return self._each(TokenFSM._is_final, states)

    def _item_of(self, states: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return self._each(TokenFSM._item_of, states)

    def _each(self, method: Callable[..., Array], *arrays: Int[Array, "batch"]) -> Array:
        shares = (jnp.split(array, len(self.tables)) for array in arrays)
        return jnp.concatenate(list(map(method, self.tables, *shares)))


Table: TypeAlias = TokenFSM | RowTables


def read_constraint(fsm: Any, batch_size: int, vocabulary: Vocabulary) -> Table | None:
    if not isinstance(fsm, list | tuple):
        table = None if fsm is None else compile(fsm, vocabulary)
        if table is not None and table._rows is not None:
            _check_count(table._rows, batch_size)
        return table
    if any(isinstance(each, str) for each in fsm):
        raise Error(
            "A list holds a constraint for each row, and a str is not one. "
            "Use `jfsm.choice([text, ...])` for one of several texts, or `jfsm.regex(pattern)` for a pattern."
        )
    _check_count(len(fsm), batch_size)
    if all(each is None for each in fsm):
        return None
    if not is_traced(fsm):
        return stack(fsm, vocabulary)
    tables = tuple(stack([None], vocabulary) if each is None else compile(each, vocabulary) for each in fsm)
    if any(table._rows not in (None, 1) for table in tables):
        raise Error("A row takes one constraint, not a stack of them. Pick one with `table[index]`.")
    return RowTables(tables)


def _check_count(constraints: int, batch_size: int) -> None:
    if constraints != batch_size:
        raise Error(
            f"There are {constraints} constraints for {batch_size} prompts. Give one for all the prompts, or "
            "a list of the same length."
        )
