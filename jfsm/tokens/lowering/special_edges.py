"""Finds the tokens that an automaton's special symbols stand for, in one vocabulary."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jfsm._errors import Error, UnsupportedError
from jfsm.automata import ByteDFA
from jfsm.automata.core import specials
from jfsm.tokens.text.special_tokens import named_id, special_ids
from jfsm.tokens.vocabulary import Vocabulary

Ids = Int[np.ndarray, "_"]
Pairs = Int[np.ndarray, "2 _"]  # sources and targets


class SpecialEdges(NamedTuple):
    groups: list[tuple[Ids, Pairs]]  # disjoint sets of tokens, each with its edges
    group_of: Int[np.ndarray, "vocab"]  # equal only for tokens that the symbols treat alike
    reserved: list[int]  # the tokens that are symbols and never text, so they lose the moves of their bytes

    def tells_apart(self, duplicates: Int[np.ndarray, "2 duplicates"]) -> Bool[np.ndarray, "duplicates"]:
        """For pairs of tokens with the same bytes, whether the special symbols treat the two differently."""
        return self.group_of[duplicates[0]] != self.group_of[duplicates[1]]

    def text_moves(
        self, moves: Int[np.ndarray, "3 _"], duplicates: Int[np.ndarray, "2 duplicates"]
    ) -> Int[np.ndarray, "3 _"]:
        """Corrects a walk's (source, token, target) moves for the special symbols.

        The walk follows only the first of two tokens with the same bytes, so the second gets a copy of its
        moves where the two differ. Reserved tokens lose their moves.
        """
        found = [moves]
        for later, first in duplicates[:, self.tells_apart(duplicates)].T:
            found.append(moves[:, moves[1] == first])
            found[-1][1] = later
        moves = np.hstack(found)
        return moves.compress(~np.isin(moves[1], self.reserved), axis=1)


def special_edges(dfa: ByteDFA, vocabulary: Vocabulary) -> SpecialEdges:
    names, is_reserved = list(dfa.specials), np.zeros(len(vocabulary), bool)
    sets = [specials.token_set(name) or specials.TokenSet((name,)) for name in names]
    for tokens in sets:
        for member in tokens.members:
            is_reserved[_ids(member, vocabulary)] |= tokens.reserved or not specials.id_range(member)
    group_of, names_of = np.zeros(len(vocabulary), np.intp), [list[str]()]

    def split(ids: Ids, added: list[str]) -> None:
        before, numbers = np.unique(group_of[ids], return_inverse=True)
        group_of[ids] = len(names_of) + numbers
        names_of.extend([names_of[number] + added for number in before])

    held = [_held(tokens, is_reserved, vocabulary) for tokens in sets]
    for name, ids in zip(names, held, strict=True):
        split(ids, [name])
    if any(map(specials.token_set, names)):
        split(is_reserved.nonzero()[0], [])
        split(np.array(vocabulary.eos_ids, np.intp), [])
    alone = {name for name, ids in zip(names, held, strict=True) if len(ids) == 1}
    groups = []
    for number, own in enumerate(names_of):
        if own and len(ids := (group_of == number).nonzero()[0]):
            pairs = _joined(own, dfa, int(ids[0]))
            if ids[0] in vocabulary.eos_ids:
                pairs = _ending(pairs, dfa, [name for name in own if name in alone])
            elif not is_reserved[ids[0]]:
                _check_apart_from_text(own[0], ids, pairs, dfa, vocabulary)
            groups.append((ids, pairs))
    return SpecialEdges(groups, group_of, is_reserved.nonzero()[0].tolist())


def _ids(member: str, vocabulary: Vocabulary) -> Ids:
    if not (ids := specials.id_range(member)):
        return np.array([named_id(vocabulary, member)])
    if ids.stop > len(vocabulary):
        raise Error(f"The constraint names {member}, and the vocabulary's ids end at {len(vocabulary) - 1}.")
    return np.arange(ids.start, ids.stop)


def _held(tokens: specials.TokenSet, is_reserved: Bool[np.ndarray, "vocab"], vocabulary: Vocabulary) -> Ids:
    listed = [_ids(member, vocabulary) for member in tokens.members]
    if not tokens.negated:
        return np.concatenate(listed)
    has_text = np.fromiter(map(bool, vocabulary.tokens), bool, len(vocabulary))
    is_held = is_reserved | (has_text & (not tokens.special_only))
    # The ids that only pad a model's vocabulary have no name, and are no tokens.
    is_held[list(special_ids(vocabulary).values()) or ~has_text] = True
    is_held[np.concatenate([*listed, np.array(vocabulary.eos_ids, np.intp)])] = False
    return is_held.nonzero()[0]


def _joined(names: list[str], dfa: ByteDFA, token: int) -> Pairs:
    """Merges the edges of several symbols that all stand for this token."""
    if len(names) == 1:
        return dfa.specials[names[0]]
    pairs = np.unique(np.hstack([dfa.specials[name] for name in names]), axis=1)
    if len(np.unique(pairs[0])) < pairs.shape[1]:
        raise UnsupportedError(
            f"The token {token} is {' and '.join(map(repr, names))}, which may come at one place and lead "
            "different ways. Give all tokens by name, or all by id."
        )
    return pairs


def _ending(pairs: Pairs, dfa: ByteDFA, sole_names: list[str]) -> Pairs:
    """An end-of-text id ends a row, so it keeps only the edges after which nothing may come."""
    sources = np.concatenate([dfa.source, *(own[0] for own in dfa.specials.values())])
    for name in sole_names:
        if np.isin(dfa.specials[name][1], sources).any():
            raise UnsupportedError(
                f"The special token {name!r} is an end-of-text id, which ends a row, and the constraint goes "
                "on after it. Make it the last symbol, or use a vocabulary whose `eos_ids` lack it."
            )
    return pairs if sole_names else pairs[:, dfa.accepting[pairs[1]] & ~np.isin(pairs[1], sources)]


def _check_apart_from_text(name: str, ids: Ids, pairs: Pairs, dfa: ByteDFA, vocabulary: Vocabulary) -> None:
    """Refuses tokens that one state could take both as a symbol and as text, since a token has one move."""
    firsts = sorted({token[0] for id_ in ids.tolist() if (token := vocabulary.tokens[id_])})
    beside = np.isin(dfa.source, pairs[0])
    if (np.searchsorted(firsts, dfa.low[beside]) < np.searchsorted(firsts, dfa.high[beside], "right")).any():
        raise UnsupportedError(
            f"{name!r} holds tokens of text, at a place where they may also begin the grammar's own text. "
            "That is not supported: write a pattern for the text, and name only special tokens."
        )
