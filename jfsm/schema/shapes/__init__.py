"""Reduces a schema to a union of *shapes*: sets of values of one JSON type, with no logical keywords left."""
