"""Builds one deterministic pushdown automaton from the rules of a grammar, and runs it on the host.

`depths` drives the build: `subsets` determinises the rules, with `lexer` for Lark's terminals, and
`reduction` minimises the result. `pushdown` defines that result, and is the place to start reading.
"""
