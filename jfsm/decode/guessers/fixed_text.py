"""Guesses the text that the constraint fixes, such as the keys of a JSON object.

It proposes the longest token that the mask allows, since that is usually how a tokenizer splits such text.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jfsm.decode.engine.guesser import NO_GUESS, Guesser, Proposals, Question
from jfsm.decode.engine.request import Request
from jfsm.tokens import token_sizes

_GRADES = 4


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FixedText(Guesser):
    kinds = _GRADES

    def propose(
        self, memory: None, own: None, request: Request, question: Question
    ) -> tuple[Proposals, None]:
        choices, token = question.node.choices[:, None], question.node.longest[:, None]
        # In fixed text every allowed token is a prefix of the longest, so there are at most as many as that
        # has bytes. A share near 1 is therefore a sign of fixed text.
        size = jnp.asarray(token_sizes(request.rules.vocabulary))[token]
        share = jnp.clip(size / jnp.maximum(choices, 1), 0, 1).astype(jnp.float32)
        kind = jnp.where(choices == 1, _GRADES - 1, (share * (_GRADES - 2)).astype(jnp.int32))
        prior = jnp.where(choices == 1, 1.0, 0.5 * share**2)
        return Proposals(jnp.where((choices > 0) & (share > 1 / 16), token, NO_GUESS), kind, prior), None
