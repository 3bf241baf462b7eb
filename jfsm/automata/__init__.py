"""Regular languages as minimal automata: their front ends, their algebra and their form over bytes."""

from jfsm.automata.automaton import Automaton, choice, from_interegular, regex, to_automaton
from jfsm.automata.byte_dfa import DEAD, ENDED, START, ByteDFA

__all__ = [
    "DEAD",
    "ENDED",
    "START",
    "Automaton",
    "ByteDFA",
    "choice",
    "from_interegular",
    "regex",
    "to_automaton",
]
