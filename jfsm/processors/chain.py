"""Combines a list of processors into one, and checks that each follows the protocol."""

import numbers
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jfsm._errors import Error, raised_by
from jfsm.processors.processor import Processor, Step
from jfsm.tokens import Vocabulary

_METHODS = ("init", "process", "advance")


class Chain(NamedTuple):
    """A processor that applies several others in order. `chain` returns one."""

    parts: tuple[Processor, ...]

    def check(self, vocabulary: Vocabulary) -> Bool[ArrayLike, ""]:
        valid: Any = np.True_
        for index, part in enumerate(self.parts):
            with raised_by(f"`processors[{index}]`"):
                holds = part.check(vocabulary) if hasattr(part, "check") else None
            valid &= True if holds is None else holds
        return valid

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Chain":
        return self  # A processor's values are the same for all the prompts.

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> PyTree:
        states = tuple(jax.tree.map(jnp.asarray, part.init(tokens, mask, vocab_size)) for part in self.parts)
        for index, state in enumerate(states):
            if any(leaf.shape[:1] != (len(tokens),) for leaf in jax.tree.leaves(state)):
                raise self._fault(index, "init", f"leaves with a leading axis of {len(tokens)} rows", state)
        return states

    def process(
        self, state: PyTree, logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        for index, part in enumerate(self.parts):
            result = part.process(state[index], logits, step)
            if getattr(result, "shape", None) != logits.shape:
                raise self._fault(index, "process", f"logits of shape {logits.shape}", result)
            logits = jnp.asarray(result, logits.dtype)
        return logits

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        states = tuple(part.advance(own, tokens) for part, own in zip(self.parts, state, strict=True))
        for index, (old, new) in enumerate(zip(state, states, strict=True)):
            if jax.tree.flatten(_shapes(new)) != jax.tree.flatten(_shapes(old)):
                raise self._fault(index, "advance", f"a state of the same shapes, {_shapes(old)}", new)
            for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
                if _kind(after) > _kind(before):  # The loop would cast it back, and lose its value.
                    raise Error(
                        f"`processors[{index}]`: `{type(self.parts[index]).__name__}.advance` gives "
                        f"{jnp.result_type(after)} where `init` gives {before.dtype}. Use one dtype in both."
                    )
        return jax.tree.map(jnp.asarray, states)

    def _fault(self, index: int, method: str, expected: str, found: PyTree) -> Error:
        name = f"{type(self.parts[index]).__name__}.{method}"
        return Error(f"`processors[{index}]`: `{name}` must give {expected}, not {_shapes(found)}.")


def chain(processors: Sequence[Processor]) -> Chain:
    """Combines several processors into one that applies them in order, as a list in `processors=` does.

    Example:
        >>> from jfsm.processors import chain, min_tokens, repetition_penalty
        >>> gentle = chain([repetition_penalty(1.1), min_tokens(3)])
        >>> int(jfsm.generate(params, None, "Hello", max_tokens=3, processors=[gentle]).lengths)
        3
    """
    with raised_by("chain"):
        return read_processors(processors)


def read_processors(processors: Sequence[Processor]) -> Chain:
    if hasattr(processors, "process") or not isinstance(processors, list | tuple):
        raise Error(f"`processors` must be a list of processors, not {reprlib.repr(processors)}.")
    for index, part in enumerate(processors):
        if isinstance(part, type) or not all(callable(getattr(part, name, None)) for name in _METHODS):
            raise Error(
                f"`processors[{index}]` must be an object with the methods init, process and advance, such "
                f"as `jfsm.processors.min_tokens(5)`, not {reprlib.repr(part)}."
            )
        leaves = jax.tree.leaves(part)
        if not all(isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number) for leaf in leaves):
            raise Error(
                f"`processors[{index}]`, a {type(part).__name__}, must be a pytree of arrays and numbers. "
                "Use a NamedTuple of those, or `jax.tree_util.register_dataclass` with other fields static."
            )
    return Chain(tuple(processors))


def _kind(leaf: ArrayLike) -> int:
    """Ranks a dtype as boolean (0), integer (1) or float (2). Each kind holds the values of lower ones."""
    return sum(jnp.issubdtype(jnp.result_type(leaf), kind) for kind in (jnp.number, jnp.inexact))


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: list(np.shape(leaf)), tree)
