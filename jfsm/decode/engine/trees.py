"""Lays a draft out as the tokens of one pass, and collects what the model picked after each of them.

A pass reads a row's last token, then the chain of guesses, and then *leaves*, which are alternatives to some
of the chain's guesses. For example, the chain may be " New", " York", with the leaf " Delhi" beside " York".

Only the chain's entries of the cache are ever kept, so none has to move. If the leaf is right, the row writes
it as its last pick. The guessers learn what the model picked after the leaf, and that is the next pass's
first guess. So this gains as many tokens as a tree whose leaves are kept.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jfsm.decode.engine.drafts import Draft, Drafter
from jfsm.decode.engine.guesser import NO_GUESS, RECENT, Node, Outcome
from jfsm.decode.engine.rows import Batch, Rows
from jfsm.decode.engine.step import Cursor, Rules


class GuessTree(NamedTuple):
    """The tokens that one pass reads. The first node is the row's last token, and the others are guesses."""

    tokens: Int[Array, "batch nodes"]
    depths: Int[Array, "batch nodes"]  # A node attends to this many of the first nodes, and to itself.
    is_used: Bool[Array, "batch nodes"]
    cursor: Cursor  # after each node

    @property
    def is_in_chain(self) -> Bool[Array, "batch nodes"]:
        return self.is_used & (self.depths == np.arange(self.depths.shape[1], dtype=np.int32)[None])


def chain_of(batch: Batch, draft: Draft) -> GuessTree:
    depths = lax.broadcasted_iota(jnp.int32, draft.tokens.shape, 1) + 1
    return _after_root(batch, GuessTree(draft.tokens, depths, draft.reach > 0, draft.cursor))


def tree_of(rules: Rules, batch: Batch, drafter: Drafter) -> GuessTree:
    """Builds a tree with as many guesses as the chain, from the proposals that are likeliest to be right."""
    draft, scored = drafter.draft, drafter.draft.scored
    (rows, count, width), ranks = scored.sort_keys.shape, scored.ranks
    before = jnp.column_stack([batch.running.astype(jnp.float32), draft.reach[:, :-1]])[..., None]
    # A leaf must not be taken without the chain's guess at its depth, unless that one ends the row.
    best = draft.reach[..., None]
    reach = jnp.minimum(
        before * drafter.learnt.rates.chance(scored.sort_keys, ranks), jnp.where(best > 0, best, 1)
    )
    reach = jnp.hstack([draft.reach, jnp.where(ranks > 0, reach, 0).reshape(rows, -1)])
    tokens = jnp.hstack([draft.tokens, scored.tokens.reshape(rows, -1)])
    reach, chosen = lax.top_k(reach, count)
    # The chain comes first, in order, and unused nodes last.
    chosen = jnp.sort(jnp.where(reach > 0, chosen, tokens.shape[1]), axis=1)
    is_used, parent = chosen < tokens.shape[1], jnp.where(chosen < count, chosen, (chosen - count) // width)
    tokens = jnp.where(is_used, jnp.take_along_axis(tokens, chosen, axis=1, mode="clip"), 0)
    cursor = jax.tree.map(
        lambda leaf: jax.vmap(operator.getitem)(leaf, parent), chain_of(batch, draft).cursor
    )
    cursor = rules.advance(flat(cursor), tokens.ravel(), jnp.ones(tokens.size, bool))
    cursor = jax.tree.map(lambda leaf: leaf.reshape(rows, count, *leaf.shape[1:]), cursor)
    return _after_root(batch, GuessTree(tokens, jnp.where(is_used, parent + 1, 0), is_used, cursor))


def flat(cursor: Cursor) -> Cursor:
    """Merges the axes of rows and nodes. A row's nodes are then adjacent, as a prompt's rows are."""
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:]), cursor)


def outcome_of(
    rules: Rules, tree: GuessTree, drafter: Drafter, picks: Int[Array, "batch nodes"], after: Rows
) -> Outcome:
    (rows, count), draft = picks.shape, drafter.draft
    each = jnp.arange(count, dtype=jnp.int32)[None]
    chain = jnp.hstack([drafter.recent, tree.tokens[:, 1:]])
    before = jax.vmap(operator.getitem)(chain, tree.depths[..., None] + np.arange(RECENT - 1)[None, None])
    recent = jnp.dstack([before, chain[:, RECENT - 1 :]])
    state = rules.status(flat(tree.cursor)).tag.reshape(rows, count)
    choices, longest = (
        jnp.where(tree.is_in_chain, jnp.pad(x, ((0, 0), (0, 1))), 0) for x in (draft.choices, draft.longest)
    )
    written = (after.cursor.length - tree.cursor.length[:, 0])[:, None]
    following = jnp.where(each + 1 < written, jnp.roll(state, -1, 1), rules.status(after.cursor).tag[:, None])
    nodes = Node(tree.cursor.length, recent, state, choices, longest)
    is_written = each < written
    return Outcome(
        nodes, jnp.where(tree.is_used, picks, NO_GUESS), is_written, is_written & (following != state)
    )


def _after_root(batch: Batch, guesses: GuessTree) -> GuessTree:
    root = GuessTree(batch.token, jnp.zeros_like(batch.token), batch.running, batch.rows.cursor)
    return jax.tree.map(lambda first, rest: jnp.concatenate([first[:, None], rest], axis=1), root, guesses)
