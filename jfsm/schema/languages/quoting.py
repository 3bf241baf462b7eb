"""From strings to the JSON literals that spell them."""

import functools
import json
from collections.abc import Hashable
from typing import Any

from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet
from jfsm.automata.core.dfa import DFA, EMPTY
from jfsm.schema.languages.cache import cached_dfa

# What follows the backslash, for each character that JSON cannot write as itself.
_ESCAPES = {character: json.dumps(character)[2:-1] for character in ['"', "\\", *map(chr, range(32))]}
_SINGLES = {character: charset.single(character) for character in {*_ESCAPES, *"".join(_ESCAPES.values())}}

_OPEN, _CLOSED = "open", "closed"


def quoted(decoded: DFA, budget: Budget) -> DFA:
    """The literals of these strings, quotes included, as `json.dumps(s, ensure_ascii=False)` writes them."""
    return cached_dfa(_quoted, decoded, budget=budget) if decoded.states else EMPTY


def _quoted(decoded: DFA, budget: Budget) -> DFA:
    """A state is one of `decoded`, or inside an escape: (letters read, the edges that it may yet take)."""
    alphabet = Alphabet([*decoded.charsets, *_SINGLES.values()], budget)
    bit = {character: alphabet.masks[chars] for character, chars in _SINGLES.items()}
    escaped = sum(bit[character] for character in _ESCAPES)
    rows = [[(alphabet.masks[chars], target) for chars, target in row] for row in decoded.rows()]
    accepting = decoded.accepting.tolist()

    @functools.cache
    def next_letters(read: int, candidates: int) -> tuple[int, dict[int, int]]:
        """The letters that end the escape of a candidate, and the candidates left after each other letter."""
        ending, going_on = 0, dict[int, int]()
        for character, letters in _ESCAPES.items():
            if candidates & bit[character]:
                letter = bit[letters[read]]
                if len(letters) == read + 1:
                    ending |= letter
                else:
                    going_on[letter] = going_on.get(letter, 0) | bit[character]
        return ending, going_on

    def step(state: Any) -> tuple[bool, list[tuple[int, Hashable]]]:
        moves: list[tuple[int, Hashable]]
        if isinstance(state, int):
            moves = [(mask & ~escaped, target) for mask, target in rows[state] if mask & ~escaped]
            if edges := tuple([(mask & escaped, target) for mask, target in rows[state] if mask & escaped]):
                moves.append((bit["\\"], (0, edges)))
            if accepting[state]:
                moves.append((bit['"'], _CLOSED))
            return False, moves
        if isinstance(state, str):
            return (True, []) if state == _CLOSED else (False, [(bit['"'], 0)])
        read, edges = state
        moves, longer = [], dict[int, list[tuple[int, int]]]()
        for candidates, target in edges:
            ending, going_on = next_letters(read, candidates)
            if ending:
                moves.append((ending, target))
            for letter, left in going_on.items():
                longer.setdefault(letter, []).append((left, target))
        return False, moves + [(letter, (read + 1, tuple(left))) for letter, left in longer.items()]

    start: Hashable = _OPEN
    return explore(start, step, alphabet, budget)
