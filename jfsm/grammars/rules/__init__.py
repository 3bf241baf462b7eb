"""Turns a grammar's syntax trees into one DFA for the root and one for each box.

A *box* is a rule that is entered by a push and left by a pop, such as `"(" expr ")"`. `boxes` finds them,
`network` builds a DFA for every rule, and `flatten` inlines the rules that are not boxes.
"""
