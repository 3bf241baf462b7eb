"""Adds the moves of the tokens that an automaton names. Each has a class to itself."""

import numpy as np
from jaxtyping import Bool, Int

from jfsm._errors import UnsupportedError
from jfsm.automata import ByteDFA
from jfsm.tokens.host_table import index_dtype
from jfsm.tokens.lowering.classes import TokenMoves
from jfsm.tokens.text.special_tokens import named_id
from jfsm.tokens.vocabulary import Vocabulary

Edges = dict[int, Int[np.ndarray, "2 _"]]  # by a token's id: sources and targets


def special_edges(dfa: ByteDFA, vocabulary: Vocabulary) -> Edges:
    edges = {named_id(vocabulary, name): pairs for name, pairs in dfa.specials.items()}
    for (name, (_, targets)), id_ in zip(dfa.specials.items(), edges, strict=True):
        sources = [dfa.source, *(pairs[0] for pairs in edges.values())]
        if id_ in vocabulary.eos_ids and np.isin(targets, np.concatenate(sources)).any():
            raise UnsupportedError(
                f"The special token {name!r} is an end-of-text id, which ends a row, and the constraint goes "
                "on after it. Make it the last symbol, or use a vocabulary whose `eos_ids` lack it."
            )
    return edges


def with_specials(moves: TokenMoves, edges: Edges, in_part: Bool[np.ndarray, "states"]) -> TokenMoves:
    """A named token that has bytes loses their moves: it is the symbol, and never text."""
    token_class = moves.token_class.copy()
    token_class[list(edges)] = moves.classes + np.arange(len(edges))
    is_used = np.zeros(moves.classes + len(edges), bool)
    is_used[0] = is_used[token_class] = True
    renumbered = (is_used.cumsum() - 1).astype(index_dtype(int(is_used.sum())))
    own = [pairs[:, in_part[pairs[0]]] for pairs in edges.values()]
    source, target = np.hstack(own).astype(moves.source.dtype)
    move_class = token_class[list(edges)].repeat([pairs.shape[1] for pairs in own])
    kept = slice(None) if is_used.all() else is_used[moves.move_class]
    return TokenMoves(
        token_class=renumbered.take(token_class),
        classes=int(is_used.sum()),
        move_class=np.concatenate([renumbered.take(moves.move_class[kept]), renumbered.take(move_class)]),
        source=np.concatenate([moves.source[kept], source]),
        target=np.concatenate([moves.target[kept], target]),
    )
