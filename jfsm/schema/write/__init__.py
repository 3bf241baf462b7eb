"""Writes shapes as the syntax tree of JSON text, within bounds that keep its automaton small."""
