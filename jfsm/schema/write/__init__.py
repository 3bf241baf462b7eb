"""Turns shapes into the graph of values that `jfsm.grammars.values` builds an automaton from."""
