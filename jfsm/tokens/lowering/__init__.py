"""Lowering: turns an automaton over bytes into a table over tokens, on the host.

A *move* is an allowed transition of the table: a source state, a class of tokens and a target state. Tokens
are in one *class* if they lead to the same target from every state. The states are split into *parts*, and
each part has its own classes.

`lower.py` lowers a DFA, with the classes that `classes.py` finds. `lower_pushdown.py` lowers an automaton
with a stack, and most of the other modules serve it.
"""
