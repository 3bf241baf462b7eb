"""The path by which pickles from jfsm 0.1 name `DFA`. Import it from `jfsm.automata.core.dfa`."""

from jfsm.automata.core.dfa import DFA

__all__ = ["DFA"]
