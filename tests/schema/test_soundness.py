"""Whatever a table lets through, `jsonschema` validates."""

import json
import random

import pytest

import jfsm
from tests.schema.random_schemas import random_schema, random_value
from tests.schema.walks import VOCABULARY, loads, random_texts, validator_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def finished_texts(constraint):
    try:
        return random_texts(jfsm.compile(constraint, VOCABULARY))
    except jfsm.UnsatisfiableError:
        return set()


@pytest.mark.parametrize("seeds", [range(60), range(60, 120)])
@pytest.mark.usefixtures("optimised")
def test_walks_through_token_tables_are_valid_and_meet_no_dead_end(seeds):
    checked = 0
    for seed in seeds:
        rng = random.Random(seed)
        schema = random_schema(rng)
        options = {
            "additional_properties": rng.random() < 0.5,
            "key_order": rng.choice(["required", "required", "declared", "any"]),
            "whitespace": rng.choice(["default", "default", "compact", "indented"]),
        }
        if options["whitespace"] == "indented" or rng.random() < 0.2:
            options |= {"max_depth": 2, "max_free_depth": 1}
        try:
            constraint = jfsm.json_schema(schema, dialect="json-schema", **options)
        except jfsm.UnsupportedError:
            continue
        validator = validator_of(schema)
        for text in finished_texts(constraint):
            assert validator.is_valid(loads(text)), (seed, text)
            checked += 1
    assert checked > 300


def test_no_invalid_value_is_accepted_and_most_valid_ones_are():
    valid = accepted = 0
    for seed in range(300, 600):
        rng = random.Random(seed)
        schema = random_schema(rng)
        try:
            automaton = jfsm.json_schema(schema, additional_properties=True, key_order="any")
        except jfsm.UnsupportedError:
            continue
        validator = validator_of(schema)
        for value in (random_value(rng) for _ in range(30)):
            is_valid, is_accepted = (
                validator.is_valid(loads(json.dumps(value))),
                automaton.accepts(json.dumps(value, ensure_ascii=False)),
            )
            assert is_valid or not is_accepted, (seed, value)
            valid, accepted = valid + is_valid, accepted + is_accepted
    assert accepted > 0.85 * valid > 1000


@pytest.mark.parametrize(
    ("broken", "valid"),
    [
        ([{"patternProperties": {"^a": {"type": "string"}}}], '{"b": "", "ab": 1}'),
        ([{"propertyNames": {"maxLength": 1}}], '{"ab": 1, "b": 2}'),
        ([{"propertyNames": {"pattern": "a"}}, {"patternProperties": {"b": False}}], '{"a": 1, "b": 2}'),
    ],
)
@pytest.mark.parametrize("size", [{}, {"maxProperties": 2}])
def test_an_undeclared_key_breaks_a_schema_if_nothing_else_can(broken, valid, size):
    schema = {"type": "object", "not": {"anyOf": broken}, **size}
    automaton, validator = jfsm.json_schema(schema, max_free_depth=0), validator_of(schema)
    assert automaton.accepts(valid)
    texts = finished_texts(automaton)
    assert texts
    assert all(validator.is_valid(loads(text)) for text in texts)
    assert not any(map(automaton.accepts, ["{}", '{"a": ""}', '{"a": 1, "a": ""}']))
