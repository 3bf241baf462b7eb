"""Reads the state machines of interegular."""

from collections.abc import Hashable

from interegular import FSM
from interegular.fsm import anything_else

from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet, CharSet
from jfsm.automata.core.dfa import DFA


def from_fsm(fsm: FSM, budget: Budget) -> DFA:
    budget.spend(10 * len(fsm.alphabet))
    charsets = _charsets_by_key(fsm)
    alphabet = Alphabet(charsets.values(), budget)
    masks = {key: alphabet.masks[chars] for key, chars in charsets.items() if chars}

    def step(state: Hashable) -> tuple[bool, list[tuple[int, Hashable]]]:
        row = fsm.map.get(state, {})
        budget.spend(len(row) * alphabet.weight)
        return state in fsm.finals, [(masks[key], target) for key, target in row.items() if key in masks]

    return explore(fsm.initial, step, alphabet, budget)


def _charsets_by_key(fsm: FSM) -> dict[Hashable, CharSet]:
    """The characters that take each transition key. A symbol that is not one character never matches."""
    named = {
        symbol: key for symbol, key in fsm.alphabet.items() if isinstance(symbol, str) and len(symbol) == 1
    }
    characters: dict[Hashable, list[str]] = {}
    for symbol, key in named.items():
        characters.setdefault(key, []).append(symbol)
    charsets = {key: charset.of(symbols) for key, symbols in characters.items()}

    # Pickle and deepcopy make a new `anything_else`, so it is found by type.
    wildcards = [symbol for symbol in fsm.alphabet if isinstance(symbol, type(anything_else))]
    # With no wildcard, the alphabet gives other characters the key None, which a row may hold.
    key = fsm.alphabet[wildcards[0] if wildcards and anything_else not in wildcards else anything_else]
    others = charset.complement(charset.of(named))
    charsets[key] = charset.from_ranges(others | charsets.get(key, frozenset()))
    return charsets
