"""Reduces schemas to shapes, which are sets of values of one JSON type that an automaton can spell."""
