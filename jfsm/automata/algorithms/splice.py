"""Substitutes DFAs for symbols of another DFA, by copying arrays. The result need not be minimal."""

import itertools
from collections.abc import Mapping

import numpy as np

from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA, EMPTY


class Ambiguous(Exception):
    """A piece accepts the empty text or a prefix of another of its texts, so its end cannot be detected."""


def spliced(outer: DFA, pieces: Mapping[int, DFA], budget: Budget) -> DFA:
    """Replaces each edge of `outer` whose symbol is in `pieces` with a copy of that piece.

    Each piece must accept some text. None of its texts may be empty or a prefix of another.
    """
    if not outer.states:
        return EMPTY
    labels: dict[CharSet, int] = {}
    holes = [[symbol for symbol in specials.among(chars) if symbol in pieces] for chars in outer.charsets]
    other_chars = [chars - specials.of(own) for chars, own in zip(outer.charsets, holes, strict=True)]

    def relabelled(charsets: list[CharSet] | tuple[CharSet, ...]) -> np.ndarray:
        return np.array([labels.setdefault(chars, len(labels)) if chars else -1 for chars in charsets])

    source, label = _sources(outer), relabelled(other_chars)[outer.label]
    parts = [np.stack([source, label, outer.target])[:, label >= 0]]
    states, copies, overlaps = outer.states, dict[tuple[int, int], np.ndarray](), False
    for edge in np.flatnonzero(np.array(list(map(bool, holes)))[outer.label]).tolist():
        state, then = int(source[edge]), int(outer.target[edge])
        for symbol in holes[outer.label[edge]]:
            piece = pieces[symbol]
            if (symbol, then) not in copies:
                if piece.accepting[0] or np.diff(piece.offsets)[piece.accepting].any():
                    raise Ambiguous
                target = np.where(piece.accepting[piece.target], then, piece.target + states)
                copy = np.stack([_sources(piece) + states, relabelled(piece.charsets)[piece.label], target])
                parts.append(copy)
                copies[symbol, then] = copy[1:, : piece.offsets[1]]
                states += piece.states
                budget.spend(len(target) // 2)
                budget.check_states(states)
            first = copies[symbol, then]
            parts.append(np.vstack([np.full(first.shape[1], state), first]))
        ranges = sorted(
            pair
            for own, _ in outer.edges(state)
            for chars in (other_chars[own], *(chars for hole in holes[own] for chars in _first(pieces[hole])))
            for pair in chars
        )
        overlaps |= any(low <= high for (_, high), (low, _) in itertools.pairwise(ranges))
    edges = np.hstack(parts)
    source, label, target = edges[:, edges[0].argsort(kind="stable")].astype(np.int32)
    offsets = source.searchsorted(np.arange(states + 1)).astype(np.int32)
    result = DFA(tuple(labels), offsets, label, target, np.pad(outer.accepting, (0, states - outer.states)))
    # If a piece begins with a character of another edge of the same state, the result is nondeterministic.
    return determinize(result, budget) if overlaps else result


def _sources(dfa: DFA) -> np.ndarray:
    return np.repeat(np.arange(dfa.states), np.diff(dfa.offsets))


def _first(dfa: DFA) -> list[CharSet]:
    return [dfa.charsets[label] for label, _ in dfa.edges(0)]
