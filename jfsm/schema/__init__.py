"""Turns JSON Schemas and Python types into automata, and generated texts back into objects.

`build` runs the stages in order. `python` turns a type into a schema. `read` turns that into a graph of
subschemas. `shapes` eliminates the references and the logical keywords, such as `anyOf` and `not`. `write`
turns the result into a graph of values, from which `jfsm.grammars` builds the automaton. The last two stages
get the DFAs of patterns, formats and numbers from `languages`.
"""

from jfsm.schema.build import Documents, documents_of, json_schema, left_out, schema_text
from jfsm.schema.lark_grammars import from_lark
from jfsm.schema.python.parsing import parser_for
from jfsm.schema.python.type_hints import SchemaLike
from jfsm.schema.write.options import SchemaOptions

__all__ = [
    "Documents",
    "SchemaLike",
    "SchemaOptions",
    "documents_of",
    "from_lark",
    "json_schema",
    "left_out",
    "parser_for",
    "schema_text",
]
