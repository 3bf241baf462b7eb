"""Builds the `Pushdown` of structured values, such as the JSON documents of a schema.

`forms` describes which values are allowed, and `notation` describes how they are written. `writer` builds the
automaton from the two, with `arrays` and `objects` for the containers. `states` collects the result, and
`pieces` supplies the shared DFAs of strings and numbers.
"""
