"""Builds the DFAs of single values: those of `pattern`, of `format`, and of numbers."""
