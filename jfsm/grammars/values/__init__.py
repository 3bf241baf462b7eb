"""Structured values, such as the JSON under a schema, as a `Pushdown`.

`forms` say which values are allowed, and a `notation` says how they are written. `writer` makes the
automaton, with `arrays` and `objects`. Its `states` hold copies of shared `pieces` for strings and numbers.
"""
