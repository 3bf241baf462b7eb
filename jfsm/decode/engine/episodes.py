"""Scores whole conversations. The model reads each one once, and each turn is scored with its own masks.

The model's layers run over every token, but the output head and the masks run only over the tokens that the
model wrote. `inputs/packing.py` builds the `Episodes` that this module takes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm._programs import program
from jfsm.decode.engine.measuring import Completions, measure_hidden
from jfsm.decode.engine.reading import Level
from jfsm.decode.engine.replay import head_of, hidden_before, score_rows
from jfsm.decode.engine.request import Request
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.scores import Scores, TurnScores
from jfsm.tokens import Vocabulary

BLOCK_ROWS = 16  # Turns of similar length are scored in blocks, so a long one pads only its own block.


class Passes(NamedTuple):
    """The sequences that the model reads. Every leaf begins with `[rounds, rows]`.

    A round is one forward pass over a batch. An episode needs a further round whenever its history was
    rewritten.
    """

    prompts: Prompts  # the start of each, which it may share with others
    rest: Completions


class Places(NamedTuple):
    """Where each turn's first token lies in `Passes.rest`."""

    round: Int[Array | np.ndarray, "turns"]
    row: Int[Array | np.ndarray, "turns"]
    column: Int[Array | np.ndarray, "turns"]


class Turns(NamedTuple):
    """Turns whose options are alike enough to share one `Request`, which has a prompt for each turn."""

    request: Request
    completions: Completions
    places: Places


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """The result of `pack_turns`: conversations as a pytree of arrays, ready for `score_turns`.

    The attributes are the same as those of the `TurnScores` that scoring will return, so you can use them to
    prepare advantages or masks beforehand.

    Attributes:
        tokens: Each conversation as the model will read it, padded on the right.
        mask: Which of the tokens the model wrote.
        turn: The index of the turn in which the model wrote each token, or -1.
        lengths: How many tokens each row has.
        sampled_logprobs: The log-probabilities that `generate` recorded.
    """

    tokens: Int[Array | np.ndarray, "*batch width"]
    mask: Bool[Array | np.ndarray, "*batch width"]
    turn: Int[Array | np.ndarray, "*batch width"]
    lengths: Int[Array | np.ndarray, "*batch"]
    sampled_logprobs: Float[Array | np.ndarray, "*batch width"]
    _source: Int[Array | np.ndarray, "*batch width"]  # each token's place among all of `_turns`, end to end
    _turns: tuple[Turns, ...]
    _passes: Passes | None  # None for a model that can only step
    _levels: tuple[Level, ...]
    _vocabulary: Vocabulary = dataclasses.field(metadata={"static": True})
    _members: frozenset[str] = dataclasses.field(metadata={"static": True})  # of the model

    def __repr__(self) -> str:
        return f"Episodes(shape={np.shape(self.lengths)}, width={self.tokens.shape[-1]})"


@program(large=True)
def score_episodes(model: AdaptedModel, episodes: Episodes) -> TurnScores:
    turns, passes, levels = episodes._turns, episodes._passes, episodes._levels
    if passes is None:
        scores = [score_rows(model, own.request, own.completions, (), stepwise=True) for own in turns]
    else:
        hidden, head = _hidden_of_turns(model, passes, levels, turns), head_of(model, levels)
        scores = [_measure_in_blocks(*pair, head) for pair in zip(turns, hidden, strict=True)]

    def in_place(name: str) -> Float[Array, "*batch width"]:
        figures = jnp.concatenate([getattr(own, name).ravel() for own in scores])
        return jnp.where(episodes.mask, figures[episodes._source], 0.0)

    measured = {name: in_place(name) for name in ("logprobs", "model_logprobs", "allowed_mass", "entropy")}
    known = ("tokens", "mask", "turn", "lengths", "sampled_logprobs")
    return TurnScores(**{name: lax.stop_gradient(getattr(episodes, name)) for name in known}, **measured)


def _hidden_of_turns(
    model: AdaptedModel, passes: Passes, levels: tuple[Level, ...], turns: tuple[Turns, ...]
) -> list[Float[Array, "_turns _width features"]]:
    """Returns the hidden state that predicts each token that the model wrote, grouped like `turns`."""

    def read(own: Passes) -> list[Array]:
        hidden, width = hidden_before(model, own.prompts, own.rest, levels), own.rest.tokens.shape[1]

        def picked(places: Places, tokens: int) -> Array:
            columns = hidden.shape[1] - width + places.column[:, None] + np.arange(tokens)[None]
            return hidden.at[places.row[:, None], columns].get(mode="clip")

        return [picked(each.places, each.completions.tokens.shape[1]) for each in turns]

    first, rounds = jax.tree.map(lambda leaf: leaf[0], passes), len(passes.rest.lengths)
    if rounds == 1:
        return read(first)

    # Only the device knows how many rounds the episodes need. Without a checkpoint, the backward pass would
    # reserve memory for the activations of every round, even those that are skipped.
    @jax.checkpoint
    def read_if_needed(own: Passes) -> list[Array]:
        return lax.cond(own.rest.lengths.any(), read, lambda _: nothing(), own)

    def nothing() -> list[Array]:
        return jax.tree.map(jnp.zeros_like, shapes)

    def next_round(found: list[Array], given: tuple[Int[Array, ""], Passes]) -> tuple[list[Array], None]:
        is_in = [(each.places.round == given[0])[:, None, None] for each in turns]
        return list(map(jnp.where, is_in, read_if_needed(given[1]), found)), None

    shapes = jax.eval_shape(read, first)
    return lax.scan(next_round, nothing(), (jnp.arange(rounds), passes))[0]


def _measure_in_blocks(
    turns: Turns, hidden: Float[Array, "turns width features"], head: Callable[[Array], Array]
) -> Scores:
    request, completions, _ = turns
    if len(hidden) <= BLOCK_ROWS:
        return measure_hidden(request, completions, hidden, head)

    def measure_block(block: tuple[Int[Array, "rows"], Any, Array]) -> Scores:
        return measure_hidden(request.take(block[0]), block[1], block[2], head)

    order = jnp.argsort(completions.lengths)
    rows = order.reshape(-1, BLOCK_ROWS)
    scores = lax.map(measure_block, (rows, *jax.tree.map(lambda leaf: leaf[rows], (completions, hidden))))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[jnp.argsort(order)], scores)
