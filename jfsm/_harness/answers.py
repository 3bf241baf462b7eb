"""The cache of answers for the harness's `use_cache`, with keys that cover the model and the constraint.

The harness identifies a request by its text and arguments alone, and looks it up before a back end sees it.
Two models, or two documents with one prompt and different constraints, would then share an answer. So this
module makes the harness's own lookups miss, and stores jfsm's answers in the same database.
"""

import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jfsm.decode.inputs.checksums import checksums
from jfsm.decode.model import Model


class Answers:
    """Takes over the harness's `SqliteDict`, and leaves other back ends' entries unchanged."""

    def __init__(self, database: Any) -> None:
        self._database, self._own_type = database, type(database)
        unused = {"__contains__": lambda *_: False, "__setitem__": lambda *_: None}
        database.__class__ = type(self._own_type.__name__, (self._own_type,), unused)

    def get(self, key: str) -> Any:
        """Returns the cached answer, or None if there is none."""
        try:
            return self._database[key]
        except KeyError:
            return None

    def put(self, key: str, answer: Any) -> None:
        self._own_type.__setitem__(self._database, key, answer)


def model_digest(params: Model) -> str:
    """Hashes a model's weights, settings and traced program, which covers the function given to `bind`."""
    tokens = np.zeros((1, 2), np.int32)
    program = jax.make_jaxpr(lambda model: model.prefill(tokens, tokens == 0, 2)[0])(params)
    return digest((checksums(params), program.consts), f"{jax.tree.structure(params)} {program}")


def digest(tree: PyTree, text: str = "") -> str:
    """Hashes a pytree's arrays and static parts. The result is the same in every process."""
    leaves, structure = jax.tree.flatten(tree)
    hashed = hashlib.sha256(re.sub(" at 0x[0-9a-fA-F]+", "", f"{structure} {text}").encode())
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        hashed.update(f"{array.dtype} {array.shape}".encode())
        hashed.update(array.ravel().view(np.uint8).data)
    return hashed.hexdigest()
