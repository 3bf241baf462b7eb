"""Whatever a table lets through, `jsonschema` validates."""

import json
import math
import random

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import jfsm
from tests.schema.random_schemas import random_schema, random_value

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PIECES = [bytes([byte]) for byte in range(128)] + [
    b"\xc3",
    b"\xa9",
    "é".encode(),
    b'"a"',
    b'":',
    b'",',
    b"]}",
]
VOCABULARY = jfsm.Vocabulary([None, *PIECES], eos_ids=0)
# Walks favour the names that the schemas use, and whatever brings them to an end.
BIAS = np.array([2.0] + [4.0 * any(c in piece for c in b'"]},ab\xc3') for piece in PIECES], np.float32)
SMALL = {"max_depth": 2, "max_free_depth": 1}


@jax.jit
def walk(table, noise):
    def step(state, noise):
        tokens = jnp.argmax(jnp.where(table.allowed(state), BIAS[None] + noise, -jnp.inf), axis=1)
        return table.advance(state, tokens), tokens

    return jax.lax.scan(step, table.init(noise.shape[1]), noise)[1].T


def validator_of(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def compiled(seed):
    """A schema with its options and automaton, which is None if the schema is refused."""
    rng = random.Random(seed)
    schema = random_schema(rng)
    options = {
        "additional_properties": rng.random() < 0.5,
        "key_order": rng.choice(["declared", "declared", "any"]),
        "whitespace": rng.choice(["default", "default", "compact", "indented"]),
    }
    try:
        return schema, jfsm.json_schema(schema, **options, **SMALL)
    except (jfsm.UnsupportedError, jfsm.LimitError):
        return schema, None


def finished_texts(automaton, noise):
    try:
        table = jfsm.compile(automaton, VOCABULARY)
    except jfsm.UnsatisfiableError:
        return set()
    rows = [row[: row.index(0)] for row in walk(table, noise).tolist() if 0 in row]
    return {b"".join(PIECES[token - 1] for token in row).decode() for row in rows}


@pytest.fixture(scope="module")
def noise():
    return jnp.asarray(np.random.default_rng(0).gumbel(size=(80, 48, len(VOCABULARY))), jnp.float32)


def test_walks_through_token_tables_are_valid(noise):
    checked = 0
    for seed in range(100):
        schema, automaton = compiled(seed)
        validator = validator_of(schema)
        for text in finished_texts(automaton, noise) if automaton else ():
            assert validator.is_valid(json.loads(text)), (seed, text)
            checked += 1
    assert checked > 1000


def test_no_invalid_value_is_accepted_and_most_valid_ones_are():
    valid = accepted = 0
    for seed in range(300, 600):
        rng = random.Random(seed)
        schema = random_schema(rng)
        try:
            automaton = jfsm.json_schema(
                schema, additional_properties=True, key_order="any", max_free_depth=3
            )
        except (jfsm.UnsupportedError, jfsm.LimitError):
            continue
        validator = validator_of(schema)
        for value in (random_value(rng) for _ in range(30)):
            is_valid, is_accepted = (
                validator.is_valid(value),
                automaton.accepts(json.dumps(value, ensure_ascii=False)),
            )
            assert is_valid or not is_accepted, (seed, value)
            valid, accepted = valid + is_valid, accepted + is_accepted
    assert accepted > 0.85 * valid > 1000


def test_the_stack_accepts_no_invalid_value_and_all_that_an_automaton_does(noise):
    grammars = walked = 0
    for seed in range(600, 680):
        rng = random.Random(seed)
        schema = random_schema(rng)
        try:
            automaton = jfsm.json_schema(schema, additional_properties=True, **SMALL)
            grammar = jfsm.json_schema(schema, additional_properties=True, **dict.fromkeys(SMALL, math.inf))
        except (jfsm.UnsupportedError, jfsm.LimitError):
            continue
        validator, grammars = validator_of(schema), grammars + isinstance(grammar, jfsm.Grammar)
        for value in (random_value(rng) for _ in range(30)):
            text = json.dumps(value, ensure_ascii=False)
            assert automaton.accepts(text) <= grammar.accepts(text) <= validator.is_valid(value), (
                seed,
                value,
            )
        for text in finished_texts(grammar, noise) if seed % 4 == 0 else ():
            assert validator.is_valid(json.loads(text)), (seed, text)
            walked += 1
    assert grammars > 20
    assert walked > 100


@pytest.mark.parametrize(
    ("broken", "valid"),
    [
        ([{"patternProperties": {"^a": {"type": "string"}}}], '{"b": "", "ab": 1}'),
        ([{"propertyNames": {"maxLength": 1}}], '{"ab": 1, "b": 2}'),
        ([{"propertyNames": {"pattern": "a"}}, {"patternProperties": {"b": False}}], '{"a": 1, "b": 2}'),
    ],
)
@pytest.mark.parametrize("size", [{}, {"maxProperties": 2}])
def test_an_undeclared_key_breaks_a_schema_if_nothing_else_can(broken, valid, size, noise):
    schema = {"type": "object", "not": {"anyOf": broken}, **size}
    automaton, validator = jfsm.json_schema(schema, max_free_depth=0), validator_of(schema)
    assert automaton.accepts(valid)
    texts = finished_texts(automaton, noise)
    assert texts
    assert all(validator.is_valid(json.loads(text)) for text in texts)
    assert not any(map(automaton.accepts, ["{}", '{"a": ""}', '{"a": 1, "a": ""}']))
