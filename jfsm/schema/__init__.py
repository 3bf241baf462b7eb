"""JSON Schema and Python types to automata.

`document` reads a schema as nodes, `logic` reduces them to shapes, and `writer` writes those as an automaton.
"""

from jfsm.schema.build import json_schema

__all__ = ["json_schema"]
