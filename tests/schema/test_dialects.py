"""The default dialect reads a schema as it was meant. `jsonschema` judges by the schema that was meant."""

import base64
import json
import random
import re
import warnings
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import jfsm
from jfsm.automata import to_dfa
from jfsm.schema import parser_for
from tests.schema.random_schemas import random_schema, random_value
from tests.schema.samples import samples
from tests.schema.test_json_schema import DRAFT_4, INTEGER, STRING, array, check, record
from tests.schema.walks import loads, validator_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NULLABLE = {**STRING, "nullable": True}
VALUES = [None, "a", "b", "abc", 1, 4, True, [], [None], ["a"], {}, {"a": None}, {"a": "a"}, {"b": "a"}]


def accepted(schema, values=VALUES, **options):
    automaton = jfsm.json_schema(schema, additional_properties=True, max_free_depth=1, **options)
    return [value for value in values if automaton.accepts(json.dumps(value, ensure_ascii=False))]


def valid(schema, values=VALUES):
    validator = validator_of(schema)
    return [value for value in values if validator.is_valid(loads(json.dumps(value)))]


@pytest.mark.parametrize(
    "schema",
    [
        STRING,
        {**STRING, "enum": ["a"]},
        {"const": "a"},
        {"$ref": "#/$defs/s"},
        {"allOf": [{"$ref": "#/$defs/s"}]},
        {"anyOf": [STRING, INTEGER]},
        {"oneOf": [STRING, INTEGER]},
        record("a", a=STRING),
    ],
)
def test_nullable_allows_null_beside_any_keyword(schema):
    given, meant = {**schema, "nullable": True}, {"anyOf": [schema, {"type": "null"}]}
    for place in (
        lambda part: part,
        array,
        lambda part: record("a", a=part),
        lambda part: {"enum": VALUES, "not": part},
        lambda part: {"enum": VALUES, "oneOf": [part, {"enum": ["a", 4]}]},
    ):
        definitions = {"$defs": {"s": STRING}}
        assert accepted(place(given) | definitions) == valid(place(meant) | definitions)


@pytest.mark.parametrize("first", [NULLABLE, {"$ref": "#/$defs/s"}, {"allOf": [NULLABLE]}])
@pytest.mark.parametrize("second", [{"type": "null"}, {"type": "boolean", "nullable": True}])
def test_a_nullable_branch_allows_null_though_another_does_too(first, second):
    union, definitions, values = {"oneOf": [first, second]}, {"$defs": {"s": NULLABLE}}, [None, "a", 1]
    assert accepted(union | definitions, values) == [None, "a"]
    assert accepted({"enum": values, "not": union} | definitions, values) == [1]
    assert accepted({"oneOf": [{"type": "null"}, {"const": None}, STRING]}, values) == ["a"]


def test_nullable_in_envelopes_and_tools():
    schema = {"type": "OBJECT", "properties": {"a": {"type": "STRING", "nullable": True}}, "required": ["a"]}
    check({"generationConfig": {"responseSchema": schema}}, ['{"a": null}', '{"a": ""}'], ['{"a": 1}'])
    tools = [{"name": "f", "parameters": schema}]
    assert jfsm.tool_calls(tools, "pythonic", choice="required").accepts("[f(a=None)]")


def test_a_draft_a_dialect_or_a_type_turns_nullable_off():
    noted = Annotated[str, pydantic.Field(json_schema_extra={"nullable": True})]
    for schema, dialect in ({**DRAFT_4, **NULLABLE}, None), (NULLABLE, "json-schema"), (noted, None):
        with pytest.warns(UserWarning, match="`nullable` at #/nullable is OpenAPI's"):
            check(schema, ['"a"'], ["null"], dialect=dialect)
    check({**DRAFT_4, **NULLABLE}, ["null"], [], dialect="openapi")


class Cat(pydantic.BaseModel):
    kind: Literal[1]


class Dog(pydantic.BaseModel):
    kind: Literal[2, 3]


class Fish(pydantic.BaseModel):
    kind: Literal["fish"]


def test_a_branch_keeps_the_tags_that_it_lists():
    tag = pydantic.Field(discriminator="kind")
    adapter = pydantic.TypeAdapter(Annotated[Annotated[Cat | Dog, tag] | Fish, tag])
    pets = [{"kind": kind} for kind in (1, 2, 3, "fish", "1", "Cat", "Fish")]
    assert accepted(adapter.json_schema(), pets) == pets[:4]
    unmapped = pydantic.TypeAdapter(Annotated[Cat | Fish, tag]).json_schema()
    del unmapped["discriminator"]["mapping"]
    assert accepted(unmapped, pets) == [pets[0], pets[3]]


def tagged(union, *others, mapping=None, **branches):
    options = [{"$ref": f"#/$defs/{name}"} for name in branches]
    discriminator = {"propertyName": "k", "mapping": mapping or {}}
    return {union: [*options, *others], "discriminator": discriminator, "$defs": branches}


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
@pytest.mark.parametrize(
    "other", [{"type": "null"}, STRING, {"const": 4}, {"type": "object", "additionalProperties": False}]
)
def test_a_discriminator_leaves_alone_a_branch_that_can_have_no_tag(union, other):
    member, values = record("k", k=STRING), [*VALUES, {"k": "A"}, {"k": "B"}]
    for schema in tagged(union, other, A=member), tagged(union, A=member, Other=other):
        assert accepted(schema, values) == [*valid(other), {"k": "A"}]
    assert accepted(tagged(union, A={"anyOf": [member, other]}), [None, "a", 4]) == valid(
        other, [None, "a", 4]
    )


@pytest.mark.parametrize(
    ("a", "b", "tags"),
    [
        ({**STRING, "pattern": "^a$"}, {**STRING, "pattern": "^b$"}, ["a", "b"]),
        ({**STRING, "pattern": "^[A-Z]$"}, {**STRING, "pattern": "^[A-Z]$"}, ["A", "B"]),
        (INTEGER, {**STRING, "minLength": 2}, [1, "2024-01-01"]),
        ({**STRING, "format": "date"}, {"anyOf": [STRING, INTEGER]}, ["B", "2024-01-01"]),
    ],
)
def test_a_branch_is_tagged_by_its_name_only_if_it_admits_that(a, b, tags):
    values = [{"k": tag} for tag in ("a", "b", "A", "B", "C", 1, "2024-01-01")]
    schema = tagged("oneOf", A=record("k", k=a), B=record("k", k=b))
    assert accepted(schema, values) == [{"k": tag} for tag in tags]


def test_a_mapping_spells_a_number_as_a_string():
    schema = tagged("oneOf", mapping={"x": "A", "1": "A"}, A=record("k", k={"enum": ["x", 1]}))
    assert accepted(schema, [{"k": "x"}, {"k": 1}, {"k": "1"}]) == [{"k": "x"}, {"k": 1}]


@pytest.mark.parametrize(
    ("schema", "key", "keyword", "value"),
    [
        ({"type": "object", "properties": {"a": STRING}}, "requried", "required", ["a"]),
        ({"type": "object"}, "Required", "required", ["a"]),
        ({"type": "object"}, "require", "required", ["a"]),
        ({"type": "object"}, "propertes", "properties", {"a": STRING}),
        ({"properties": {"a": {}}}, "additioalProperties", "additionalProperties", False),
        (STRING, "maxlength", "maxLength", 2),
        (STRING, "min_length", "minLength", 2),
        (STRING, "enmu", "enum", ["a"]),
        (INTEGER, "mininum", "minimum", 2),
        ({"type": "array"}, "Items", "items", STRING),
        ({}, "tpye", "type", "string"),
        ({}, "any_of", "anyOf", [STRING, INTEGER]),
        ({"$defs": {"s": STRING}}, "ref", "$ref", "#/$defs/s"),
        ({**DRAFT_4, **STRING}, "maxlength", "maxLength", 2),
    ],
)
def test_a_plain_misspelling_is_enforced_and_named(schema, key, keyword, value):
    with pytest.warns(UserWarning, match=re.escape(f"`{key}` at #/{key} is read as `{keyword}`.")):
        assert accepted({**schema, key: value}) == valid({**schema, keyword: value}) != valid(schema)
    with pytest.warns(UserWarning, match=re.escape(f"did you mean `{keyword}`?")):
        assert accepted({**schema, key: value}, dialect="json-schema") == valid(schema)


@pytest.mark.parametrize(
    "schema",
    [
        {**STRING, "constant": True},
        {**INTEGER, "cost": 4},
        {**STRING, "menu": ["a"]},
        {**STRING, "note": {}},
        {**STRING, "options": ["a"]},
        {**STRING, "ref": "User"},
        {**INTEGER, "maxlength": 1},
        {"type": "object", "requiredIf": ["a"]},
        # These would allow more.
        {"type": "object", "propertes": {"a": STRING}, "additionalProperties": False},
        {"type": "object", "allOf": [{"propertes": {"a": STRING}}], "unevaluatedProperties": False},
        {"type": "array", "prefixitems": [STRING], "items": False},
        {"type": "array", "contains": STRING, "mincontains": 0},
    ],
)
def test_a_doubtful_or_widening_guess_is_only_named(schema):
    with pytest.warns(UserWarning, match="did you mean"):
        assert accepted(schema) == valid(schema)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        # Synonyms.
        (array(STRING, choices=["a", "b"]), ["a"]),
        ({**STRING, "choices": [["a", "Apple"]]}, "a"),
        ({**STRING, "regex": "/^[a-z]+$/"}, "a"),
        ({**STRING, "regex": r"(?i)^abc\Z"}, "abc"),
        ({**STRING, "patterns": "*.py"}, "a"),
        (array({"type": "number"}, min=0, max=1), [0.1, 0.2]),
        (array(STRING, unique=True, minItems=2), ["a", "b"]),
        ({**STRING, "format": "date", "min": 2020}, "2024-01-01"),
        ({**STRING, "format": "ip_address"}, "::1"),
        ({**STRING, "format": "url"}, "example.com"),
        # A pattern says more surely than a guessed format.
        ({**STRING, "format": "datetime", "pattern": r"^\d{4}-\d\d-\d\d \d\d:\d\d$"}, "2024-01-01 10:00"),
        ({**STRING, "format": "guid", "pattern": "^[0-9a-f]{32}$"}, "a" * 32),
        # Corrections that cannot be enforced.
        ({**STRING, "patern": "*.py"}, "a"),
        ({**STRING, "ref": "#12"}, "a"),
        (array(array(STRING), uniqueitems=True), [["a"], ["b"]]),
        (array(array(STRING), uniqueitems=True, minItems=2), [["a"], ["b"]]),
        ({"type": "number", "multipleof": 3.14159}, 3.14159),
        # Corrections that leave no value.
        (array(STRING, Enum=["a", "b"]), ["a"]),
        ({**STRING, "format": "UUID", "maxLength": 32}, "a" * 32),
        ({**INTEGER, "minimum": 0.2, "Maximum": 0.8}, 1),
    ],
)
def test_a_guess_never_overrides_what_is_written(schema, value):
    for place, given in (schema, value), (record(a=schema), {"a": value}):
        with pytest.warns(UserWarning, match="did you mean"):
            assert accepted(place, [given])


@pytest.mark.parametrize("inner", [{"patern": "*.py"}, {"Enum": [1]}])
def test_a_failed_correction_leaves_the_others_in_force(inner):
    schema = {"properties": {"a": {**STRING, **inner}, "b": {**STRING, "maxlength": 1}}, "requried": ["a"]}
    with pytest.warns(UserWarning, match="read as|did you mean"):
        assert accepted(schema, [{}, {"a": "x"}, {"a": "x", "b": "xx"}]) == [{"a": "x"}]


@pytest.mark.parametrize("extra", [{"choices": ["a", "b"]}, {"maxitems": 0}])
def test_a_python_type_is_never_corrected(extra):
    with pytest.warns(UserWarning, match="did you mean"):
        assert accepted(Annotated[list[str], pydantic.Field(json_schema_extra=extra)], [["a"]])


def test_a_misspelling_that_must_be_broken_is_refused_by_name():
    with pytest.raises(jfsm.UnsupportedError, match="`requried` at #/not/requried"):
        jfsm.json_schema({"type": "object", "not": {"requried": ["a"]}})


def test_references_still_resolve_inside_a_misspelt_schema_that_must_fail():
    definitions = {"s": STRING, "list": {"maxitems": 3, "items": {"$ref": "#/$defs/s"}}}
    with pytest.warns(UserWarning, match="misspelt"):
        check({"type": "array", "not": {"$ref": "#/$defs/list"}, "$defs": definitions}, ["[1]"], ['["a"]'])


def test_with_misspellings_only_what_is_valid_both_as_written_and_as_meant_is_allowed():
    names = "type enum required maxLength minimum maxItems pattern multipleOf allOf anyOf not then"
    kept = narrowed = 0
    for seed in range(250):
        rng = random.Random(seed)
        meant = random_schema(rng)
        if "unevaluated" in (text := json.dumps(meant)):
            continue
        written = json.loads(
            re.sub(
                f'"({names.replace(" ", "|")})":',
                lambda found, rng=rng: found[0].upper() if rng.random() < 0.3 else found[0],
                text,
            )
        )
        values = [random_value(rng) for _ in range(30)]
        try:
            with warnings.catch_warnings(action="always", record=True) as notices:
                allowed = accepted(written, values, key_order="any")
        except (jfsm.UnsupportedError, jfsm.LimitError):
            continue
        assert valid(written, allowed) == allowed, seed
        if any("is no keyword" in str(notice.message) for notice in notices):
            continue  # a correction left no value, or could not be enforced
        assert valid(meant, allowed) == allowed, seed
        kept += len(allowed)
        narrowed += len(valid(written, values)) > len(valid(meant, valid(written, values)))
    assert kept > 300
    assert narrowed > 10


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"name": "Ana"}, "`name` but no keyword.*looks like data"),
        ('{"title": "Dune", "year": 1965}', "`year`"),
        ({"id": 7, "title": "Dune"}, "`id`"),
        ({"name": "report", "format": "pdf", "cost": 3}, "`name`"),
        ({"question": "q", "choices": ["a", "b"]}, "`question`"),
        ({"item": {"name": "pen"}, "qty": 2}, "`item`"),
        ({"name": "Ana", "min": 3}, "`name`"),
        ({"ref": "#12", "total": 3}, "`total`"),
        ({"name": STRING, "age": INTEGER}, "under `properties`"),
        ({"title": STRING}, "under `properties`"),
        ({"name": "t", "schema": {"name": "Ana"}}, "`name`"),
    ],
)
def test_data_is_no_schema(data, message):
    for read in jfsm.json_schema, jfsm.schema_text, parser_for:
        with pytest.raises(jfsm.Error, match=message):
            read(data)


def test_by_the_letter_data_allows_any_json():
    tools = [{"name": "f", "parameters": {"city": "Oslo"}}]
    with pytest.raises(jfsm.Error, match=r"Tool 'f'.*`city` but no keyword"):
        jfsm.tool_calls(tools, "hermes")
    with pytest.warns(UserWarning, match="allows any JSON"):
        assert accepted({"name": "Ana"}, dialect="json-schema") == VALUES
    assert jfsm.schema_text({"name": "Ana"}, dialect="json-schema") == '{"name": "Ana"}'


@pytest.mark.parametrize("name", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
def test_an_integer_format_has_the_range_of_its_type(name):
    least, most = np.iinfo(name).min, np.iinfo(name).max
    values = [least - 1, least, 0, 0.5, most, most + 1]
    for schema in {**INTEGER, "format": name}, {**DRAFT_4, "type": "number", "format": name}:
        assert accepted(schema, values) == [least, 0, most]
    assert accepted({**INTEGER, "format": name, "minimum": 1}, values) == [most]
    assert accepted({**INTEGER, "format": name}, [most + 1], dialect="json-schema") == [most + 1]
    if name.endswith("64"):
        assert accepted({**STRING, "format": name}, map(str, values)) == [str(least), "0", str(most)]


@pytest.mark.parametrize(
    ("name", "bounds", "inside", "outside"),
    [
        ("int32", {"minimum": 0, "maximum": 2**32 - 1}, [0, 2**32 - 1], [-1, 2**32]),
        ("int8", {"minimum": 0, "maximum": 255}, [255], [256]),
        ("int8", {"exclusiveMaximum": 256}, [-128, 255], [-129, 256]),
        ("int32", {"minimum": 3e9}, [3 * 10**9], [0]),
        ("uint8", {"maximum": -1}, [-1], [0]),
    ],
)
def test_a_written_bound_replaces_that_of_a_format(name, bounds, inside, outside):
    assert accepted({**INTEGER, "format": name, **bounds}, inside + outside) == inside


@pytest.mark.parametrize("name", ["int64", "byte"])
def test_a_pattern_replaces_a_format_of_openapi(name):
    assert accepted({**STRING, "format": name, "pattern": "^0x[0-9a-f]+$"}, ["0xf", "1"]) == ["0xf"]


@pytest.mark.parametrize(("name", "kind"), [("float", np.float32), ("double", np.float64)])
def test_a_float_format_never_overflows(name, kind):
    largest = str(np.finfo(kind).max)
    check({"type": "number", "format": name}, ["0.1", "-3", "1e-05", largest], ["9" * 400, "4e308"])
    for text in samples(to_dfa(jfsm.json_schema({"type": "number", "format": name})), 200, lengths=(4, 60)):
        assert np.isfinite(kind(text))


def test_byte_is_base64():
    automaton = jfsm.json_schema({**STRING, "format": "byte"})
    assert all(automaton.accepts(f'"{base64.b64encode(bytes(range(n))).decode()}"') for n in range(70))
    for text in map(json.loads, samples(to_dfa(automaton), 50)):
        assert base64.b64encode(base64.b64decode(text, validate=True)).decode() == text


def test_a_format_of_openapi_never_makes_a_value_fail():
    small = {**INTEGER, "format": "int8"}
    assert accepted({"oneOf": [small, {**INTEGER, "minimum": 0}]}, [-200, -1, 1, 200]) == [-1]
    assert accepted({**small, "enum": [1, 200]}, [1, 2, 200]) == [1, 200]


@pytest.mark.parametrize(("name", "meant"), [("datetime", "date-time"), ("UUID", "uuid")])
def test_a_misspelt_format_is_enforced(name, meant):
    with pytest.warns(UserWarning, match=f"`format` at #/format is read as `{meant}`"):
        automaton = jfsm.json_schema({**STRING, "format": name})
    assert not automaton.accepts('"soon"')
    for text in map(json.loads, samples(to_dfa(automaton), 20)):
        jsonschema.Draft202012Validator.FORMAT_CHECKER.check(text, meant)


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        ({"maxLength": 2}, "string"),
        ({"pattern": "^a"}, "string"),
        ({"minimum": 2}, "number"),
        ({"required": ["a"]}, "object"),
        ({"minItems": 1}, "array"),
        ({"properties": {"a": {}}, "allOf": [{"maxLength": 2}]}, "object"),
    ],
)
def test_a_keyword_of_one_type_implies_that_type(schema, kind):
    values = VALUES[:-1]  # the last has an undeclared key
    automaton = jfsm.json_schema(schema, max_free_depth=1)
    allowed = [value for value in values if automaton.accepts(json.dumps(value))]
    assert allowed == valid({**schema, "type": kind}, values)
    assert accepted(schema) == valid(schema)


@pytest.mark.parametrize(
    ("schema", "dialect"),
    [
        ({"additionalProperties": True, "description": "any JSON"}, None),
        ({"additionalProperties": {}}, None),
        ({"required": []}, None),
        ({"uniqueItems": False}, None),
        ({"minLength": 0}, None),
        ({"format": "int64"}, None),
        ({"minimum": 0}, "json-schema"),
        ({"required": ["a"]}, "json-schema"),
    ],
)
def test_no_type_is_implied_by_an_idle_keyword_or_by_the_letter(schema, dialect):
    automaton = jfsm.json_schema(schema, dialect=dialect, max_free_depth=1)
    assert all(map(automaton.accepts, ["null", "1", '"1"', "[]", '{"a": 1}']))
