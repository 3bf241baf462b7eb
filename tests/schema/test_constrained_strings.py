"""Automata that stand in a schema, or annotate a field."""

import dataclasses
import json
from typing import Annotated

import pydantic
import pytest

import jfsm
from jfsm.schema.python.parsing import parser_for

QUOTE = jfsm.substring('He said "go\\stop",\ntwice.')
Quote = Annotated[str, QUOTE]
TEXTS = ["He said", '"go\\stop"', ",\ntwice", "twice.", "He sai", "said twice", "", " said"]


class Model(pydantic.BaseModel):
    quote: Quote


@dataclasses.dataclass
class Record:
    quote: Quote


def cite(quote: Quote):
    """Cites."""


SCHEMA = {"type": "object", "properties": {"quote": QUOTE}, "required": ["quote"]}


@pytest.mark.parametrize("schema", [SCHEMA, Model, Record], ids=["schema", "model", "dataclass"])
def test_a_field_holds_the_strings_whose_decoded_value_the_automaton_accepts(schema, recwarn):
    constraint = jfsm.json_schema(schema)
    assert [constraint.accepts(json.dumps({"quote": text})) for text in TEXTS] == [True] * 4 + [False] * 4
    assert not constraint.accepts('{"quote": 1}')
    assert json.loads(jfsm.schema_text(schema))["properties"] == {"quote": {"type": "string"}}
    assert not recwarn


@pytest.mark.parametrize("schema", [Model, Record])
def test_parsing_checks_the_field(schema):
    assert parser_for(schema)('{"quote": "twice"}').quote == "twice"
    with pytest.raises(ValueError, match="Rejected at index 1"):
        parser_for(schema)('{"quote": "thrice"}')
    assert Model.model_json_schema()["properties"]["quote"]["type"] == "string"


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"allOf": [QUOTE, {"maxLength": 4}]}, ['"said"'], ['"twice"', '"sai"']),
        ({"allOf": [QUOTE], "enum": ["He", "She"]}, ['"He"'], ['"She"']),
        ({"type": "string", "not": QUOTE}, ['"She"'], ['"He"']),
        ({"oneOf": [QUOTE, jfsm.regex("[A-Z][a-z]+")]}, ['"She"', '"said"'], ['"He"', '"she"']),
        (
            {"type": "object", "propertyNames": QUOTE, "additionalProperties": True},
            ['{"He": 1}'],
            ['{"H": 1}'],
        ),
        (Quote | None, ['"He"', "null"], ['"H"']),
        (list[Quote], ['["He", "said"]'], ['["He", "sai"]']),
        (dict[Quote, int], ['{"He": 1}'], ['{"H": 1}']),
        (Annotated[str, QUOTE, pydantic.Field(max_length=4)], ['"said"'], ['"twice"', '"sai"']),
        (Annotated[str, pydantic.Field(max_length=4), QUOTE], ['"said"'], ['"twice"', '"sai"']),
        (Annotated[str, QUOTE, jfsm.regex("[a-z]+")], ['"said"'], ['"He"', '"sai"']),
    ],
)
def test_it_joins_the_other_rules(schema, valid, invalid, recwarn):
    assert list(filter(jfsm.json_schema(schema).accepts, valid + invalid)) == valid
    assert not recwarn


def test_schemas_that_differ_only_in_their_automata_are_not_confused():
    first, second = (jfsm.json_schema({"items": jfsm.substring(text)}) for text in ("one", "two"))
    assert (first.accepts('["one"]'), second.accepts('["one"]')) == (True, False)


@pytest.mark.parametrize(
    "tool", [cite, {"name": "cite", "parameters": SCHEMA}], ids=["function", "declaration"]
)
def test_a_tools_argument_is_constrained_and_declared_as_a_string(tool):
    calls = jfsm.tool_calls([tool], format="hermes")
    call = '<tool_call>\n{{"name": "cite", "arguments": {{"quote": "{}"}}}}\n</tool_call>'.format
    assert (calls.accepts(call("He said")), calls.accepts(call("He sai"))) == (True, False)
    assert json.loads(json.dumps(calls.tools))[0]["function"]["parameters"]["properties"] == {
        "quote": {"type": "string"}
    }


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (Annotated[int, QUOTE], "only a field of type str"),
        (Annotated[str, jfsm.from_gbnf('root ::= "(" root? ")"')], "this is a Grammar"),
        ({"items": jfsm.from_gbnf('root ::= "(" root? ")"')}, "takes an Automaton"),
        ({"items": jfsm.special("<a>")}, "special token '<a>'"),
        ({"type": "string", "pattern": QUOTE}, "not valid at #/pattern"),
        ({"type": "string", "x-jfsm-automaton": 0}, "jfsm's own"),
    ],
)
def test_what_cannot_be_enforced_is_refused(schema, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.json_schema(schema)
