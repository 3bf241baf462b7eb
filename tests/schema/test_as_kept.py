"""Schemas as people keep them: in envelopes, in other dialects, and with mistakes."""

import dataclasses
import json
import re

import jsonschema
import pydantic
import pytest

import jfsm
from jfsm.automata import to_dfa
from tests.schema.samples import samples
from tests.schema.test_json_schema import DRAFT_4, INTEGER, STRING, array, check, record

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

N = record("n", n=INTEGER)
NO_ARGUMENTS = record()


@pytest.mark.parametrize(
    ("envelope", "schema"),
    [
        ({"name": "trip", "strict": True, "schema": N}, N),
        ({"type": "json_schema", "json_schema": {"name": "t", "schema": N}}, N),
        ({"type": "json_schema", "name": "t", "schema": N}, N),
        ({"format": {"type": "json_schema", "schema": N}}, N),
        ({"model": "m", "response_format": {"type": "json_object", "json_schema": N}}, N),
        ({"responseMimeType": "application/json", "responseSchema": N}, N),
        ({"jsonSchema": {"name": "t", "schema": json.dumps(N)}}, N),
        ({"output_format": {"type": "json_schema", "schema": N}}, N),
        ({"model": "m", "output_config": {"format": {"type": "json_schema", "schema": N}}}, N),
        ({"text": {"format": {"type": "json_schema", "name": "t", "schema": N}}}, N),
        ({"generationConfig": {"temperature": 0, "responseSchema": N}}, N),
        ({"responseSchema": {"type": "STRING", "maxLength": "2"}}, {"type": "string", "maxLength": 2}),
        ({"type": "json_object"}, {"type": "object"}),
        ({"name": "f", "description": "Counts.", "parameters": N, "response": STRING}, N),
        ({"type": "function", "function": {"name": "f", "parameters": N}}, N),
        ({"type": "function", "name": "f", "parameters": N, "strict": None}, N),
        ({"type": "custom", "name": "f", "input_schema": N}, N),
        ({"name": "f", "outputSchema": STRING, "inputSchema": N}, N),
        ({"toolSpec": {"name": "f", "inputSchema": {"json": N}}}, N),
        ({"functionDeclarations": [{"name": "f", "parameters": None, "parametersJsonSchema": N}]}, N),
        ({"name": "f", "parameter_definitions": {"n": {"type": "int", "required": True}}}, N),
        ({"name": "id", "in": "query", "required": True, "schema": N}, N),
        ({"name": "t", "schema": {"$ref": "#/$defs/n", "$defs": {"n": N}}}, N),
        ({"type": "function", "function": {"name": "f"}}, NO_ARGUMENTS),
        ({"name": "f", "parameters": {}}, NO_ARGUMENTS),
        ({**N, "name": "f", "x-schema": STRING}, N),
        (record("schema", schema=N), record("schema", schema=N)),
    ],
)
def test_an_envelope_stands_for_its_schema(envelope, schema):
    automaton = jfsm.json_schema(envelope)
    assert automaton == jfsm.json_schema(json.dumps(envelope)) == jfsm.json_schema(schema)
    assert automaton == jfsm.json_schema(jfsm.schema_text(envelope))
    assert not automaton.accepts("42")


@pytest.mark.parametrize(
    ("envelope", "message"),
    [
        ({"tools": [{"name": "f"}, {"name": "g"}]}, "lists 2 tools"),
        ({"type": "function", "name": "f", "parameters": ["n"]}, "`parameters` of the tool 'f'"),
        ({"schema": "{'n': 1}"}, "not valid JSON"),
        ({"type": "json_schema", "json_schema": {"name": "t"}}, "holds no schema"),
        ({"type": "List[int]"}, "#/type"),
    ],
)
def test_a_bad_envelope_is_refused(envelope, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.json_schema(envelope)


@pytest.mark.parametrize(
    ("spelled", "standard"),
    [
        ({"type": "dict", "properties": {"x": {"type": "float"}}}, record(x={"type": "number"})),
        ({"type": "OBJECT", "properties": {"x": {"type": "STRING"}}}, record(x=STRING)),
        ({"type": "tuple", "items": {"type": ["int", "None"]}}, array({"type": ["integer", "null"]})),
        ({"type": "any", "enum": [1, "a"]}, {"enum": [1, "a"]}),
        ({"enum": [1, True, "a"], "not": {"type": ["bool", "str"]}}, {"const": 1}),
    ],
)
def test_types_as_declarations_spell_them(spelled, standard):
    assert jfsm.json_schema(spelled) == jfsm.json_schema(standard)


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def document(root, **schemas):
    return {**root, "components": {"schemas": schemas}}


CAT, DOG = record(kind=STRING, lives=INTEGER), record(kind=STRING, bark=STRING)
TAG = {"propertyName": "kind", "mapping": {"cat": ref("Cat")["$ref"], "kitten": "Cat"}}
BRANCHES = [ref("Cat"), ref("Dog")]
HEIRS = {"Cat": {"allOf": [ref("Pet"), CAT]}, "Dog": {"allOf": [ref("Pet"), DOG]}}


@pytest.mark.parametrize(
    "schema",
    [
        document({"oneOf": BRANCHES, "discriminator": TAG}, Cat=CAT, Dog=DOG),
        document({"anyOf": BRANCHES, "discriminator": TAG}, Cat=CAT, Dog=DOG),
        document(ref("Pet"), Pet={**record(kind=STRING), "discriminator": TAG}, **HEIRS),
        document({"allOf": [ref("Pet")]}, Pet={"oneOf": BRANCHES, "discriminator": TAG}, **HEIRS),
    ],
)
def test_a_discriminator_ties_each_tag_to_its_branch(schema):
    accepted = ['{"kind": "cat", "lives": 9}', '{"kind": "kitten"}', '{"kind": "Dog", "bark": ""}']
    rejected = ['{"kind": "Dog", "lives": 9}', '{"kind": "cat", "bark": ""}', '{"kind": "cow"}', "{}", "1"]
    check(schema, accepted, rejected)
    assert jfsm.json_schema(schema) == jfsm.json_schema(schema, dialect="openapi")
    automaton = jfsm.json_schema(schema, dialect="openapi", additional_properties=True, max_free_depth=1)
    for value in map(json.loads, samples(to_dfa(automaton), 50)):
        jsonschema.validate(value, {"cat": CAT, "kitten": CAT, "Dog": DOG}[value["kind"]])


def test_a_discriminator_is_named_unless_the_branches_tie_their_own_tags():
    with pytest.warns(UserWarning, match='`discriminator` at #/discriminator .*dialect="openapi"'):
        jfsm.json_schema(document({**DRAFT_4, "anyOf": BRANCHES, "discriminator": TAG}, Cat=CAT, Dog=DOG))
    cat, dog = (record("kind", kind={"const": name}) for name in ("cat", "Dog"))
    jfsm.json_schema(
        document({"oneOf": BRANCHES, "discriminator": TAG}, Cat=cat, Dog=dog), dialect="json-schema"
    )


def test_nullable():
    schema = record(a={**STRING, "nullable": True, "maxLength": 1}, b={**STRING, "nullable": False})
    check(schema, ['{"a": null}', '{"a": "x"}'], ['{"a": "xx"}', '{"b": null}'], dialect="openapi")
    check({**STRING, "not": {**STRING, "nullable": True}}, [], ["null", '""'], dialect="openapi")
    with pytest.warns(UserWarning, match='`nullable` at #/properties/a/nullable .*dialect="openapi"'):
        check(schema, ['{"a": "x"}'], ['{"a": null}'], dialect="json-schema")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"allOf": [STRING], "nullable": True}, "needs a `type`"),
        ({**STRING, "enum": ["a"], "nullable": True}, "unless `enum` lists null"),
        ({"oneOf": [CAT], "discriminator": {"propertyName": "kind"}}, "not a `$ref`"),
        ({**CAT, "discriminator": {"propertyName": "kind"}}, "no branches"),
        (document({"oneOf": [ref("Dog")], "discriminator": TAG}, Cat=CAT, Dog=DOG), "maps 'cat'"),
    ],
)
def test_what_openapi_itself_ignores_is_named(schema, message):
    with pytest.warns(UserWarning, match=re.escape(message)):
        jfsm.json_schema(schema, dialect="openapi")


def closed(*required, **members):
    return {**record(*required, **members), "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({**STRING, "maxlength": 2}, "`maxlength` at #/maxlength is no keyword: did you mean `maxLength`?"),
        (
            record(a={**INTEGER, "mininum": 2}),
            "#/properties/a/mininum is no keyword: did you mean `minimum`?",
        ),
        ({"any_of": [STRING]}, "`anyOf`?"),
        ({"tpye": "string"}, "`type`?"),
        ({**STRING, "max": 2}, "`maxLength`?"),
        ({**STRING, "regex": "a"}, "`pattern`?"),
        ({**INTEGER, "divisibleBy": 2}, "`multipleOf`?"),
        ({"type": "object", "age": INTEGER}, "`age` at #/age is no keyword, but holds a schema"),
        ({"name": "f", "parameters": {"n": INTEGER}}, "`n` at #/n is no keyword, but holds a schema"),
        ({**N, "parameters": N}, "`parameters` at #/parameters is no keyword, but holds a schema"),
        ({"schema": STRING, "table": STRING}, "`schema` at #/schema is no keyword, but holds a schema"),
        ({"tools": ["saw"]}, "has `tools` but no keyword"),
        ({"name": "Ana", "age": 31}, "has `name` but no keyword, so it allows any JSON"),
        (array(STRING, maxLength=2), "does not apply to the type array: did you mean `maxItems`?"),
        ({"type": "array", "properties": {"n": INTEGER}}, "`properties` at #/properties does not apply"),
        ({**INTEGER, "then": {"minimum": 1}}, "has no `if`"),
        ({**DRAFT_4, "$ref": "#/$defs/a", "maximum": 3, "$defs": {"a": INTEGER}}, "beside `$ref`"),
        ({**STRING, "format": "datetime"}, "did you mean 'date-time'?"),
        ({**STRING, "pattern": "/^a$/i"}, "between slashes"),
        ({**STRING, "pattern": "^[[:alpha:]]+$"}, "POSIX class `[:alpha:]`"),
        (record(a=STRING, additionalProperties=False), "belongs beside it"),
        ('{"type": "string", "maxLength": 2, "maxLength": 9}', "`maxLength` twice"),
        (record(a={"allOf": [closed("x", x=STRING), closed("y", y={})]}), "asked at #/properties/a."),
        ({"allOf": [closed(x=STRING), closed(y=STRING)]}, "asked at #/allOf/1/properties/y, since"),
        (record(a={**INTEGER, "minimum": 0.2, "maximum": 0.8}), "asked at #/properties/a."),
        (array({**INTEGER, "enum": ["1"]}), "asked at #/items."),
    ],
)
def test_what_is_ignored_but_was_meant_is_named(schema, message):
    with pytest.warns(UserWarning, match=re.escape(message)):
        jfsm.json_schema(schema, dialect="json-schema")


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"title": "Anything", "description": "", "x-owner": "me"},
        {**STRING, "default": N, "example": N, "x-maxLength": 2, "x-schema": N, "_format": "date"},
        {**STRING, "format": "password", "readonly": True, "decription": "", "unique": True},
        {**STRING, "storage": {"type": "string", "engine": "x"}, "options": {"hidden": True}},
        {"$ref": "#/models/n", "models": {"n": N, "type": "object"}, "$defs": {"unused": {"maxlength": 1}}},
        record(maxlength=INTEGER, nullable=STRING, discriminator=STRING),
        {"type": ["string", "null"], "nullable": True, "maxLength": 2},
        {"const": {"maxlength": 2}},
        record(a=False, b={"not": {}}),
        {"allOf": [record(a=STRING), record(a=False)]},
        {**record(a=STRING, b=STRING), "oneOf": [closed("a", a={}), closed("b", b={})]},
        record(child={"$ref": "#"}, children=array({"$ref": "#"})),
    ],
)
def test_annotations_and_what_is_deliberate_stay_quiet(schema):
    jfsm.json_schema(schema, max_depth=1)


@dataclasses.dataclass
class Point:
    x: int


class Trip(pydantic.BaseModel):
    """A journey."""

    city: str = pydantic.Field(description="Such as Tromsø", pattern=r"^\w+$")
    nights: int | float = pydantic.Field(ge=1, validation_alias=pydantic.AliasPath("stay", "nights"))


def test_a_schema_as_text():
    assert jfsm.schema_text({"name": "t", "schema": N}) == jfsm.schema_text(json.dumps(N)) == json.dumps(N)
    assert jfsm.schema_text(N, indent=2) == json.dumps(N, indent=2)
    assert json.loads(jfsm.schema_text(Point)) == closed("x", x=INTEGER)
    text = jfsm.schema_text(Trip)
    assert all(part in text for part in ("A journey.", "Such as Tromsø", json.dumps(r"^\w+$")))
    validator = jsonschema.Draft202012Validator(json.loads(text))
    assert [validator.is_valid({"city": "a", "stay": {"nights": n}}) for n in (0, 1)] == [False, True]
    with pytest.raises(jfsm.Error, match="not a value of type int"):
        jfsm.schema_text(1)
    with pytest.raises(jfsm.Error, match="indent must be"):
        jfsm.schema_text(N, indent=-1)
