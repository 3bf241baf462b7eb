"""JSON Schema and Python types to automata, and generated texts back to objects.

`build` runs the stages in order: `python` turns a type into a schema, `read` makes it a graph, `shapes`
reduces that to sets of values, and `write` spells those. The last two take DFAs from `languages`.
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
