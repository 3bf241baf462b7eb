import itertools
import json
import math
import random
from fractions import Fraction

import jsonschema
import pytest

import jfsm
from jfsm.automata.core.budget import Budget
from jfsm.schema.languages.numbers import Bound, excluding, number_language
from tests.schema.samples import samples

BOUNDS = [
    0,
    1,
    -2,
    2,
    100,
    0.1,
    -0.25,
    99.99,
    1e-7,
    5e-324,
    1e23,
    2**53 + 1,
    2**63 - 1,
    1.7976931348623157e308,
]
ORDINARY = [0, 1, -1, 2, 3, 7, 10, 99, 100, 101, 12345, -2.0, -0.25, 0.0, 0.1, 0.5, 1.0, 99.99, 99.995, 1e15]


def exact(number):
    return Fraction(repr(number))


def language(**schema):
    def bound(inclusive, exclusive):
        key = exclusive if exclusive in schema else inclusive
        return Bound(exact(schema[key]), key == exclusive) if key in schema else None

    return number_language(
        integer=schema.get("type") == "integer",
        lower=bound("minimum", "exclusiveMinimum"),
        upper=bound("maximum", "exclusiveMaximum"),
        multiple_of=[exact(schema["multipleOf"])] if "multipleOf" in schema else [],
        budget=Budget(),
    )


def check_both_ways(schema, values):
    dfa, rounded = language(**schema), jsonschema.Draft202012Validator(schema)
    fractions = {key: exact(value) for key, value in schema.items() if key != "type"}
    unrounded = jsonschema.Draft202012Validator(fractions)
    for text in samples(dfa, 40, lengths=(1, 3, 8, 25)):
        assert rounded.is_valid(json.loads(text)), (schema, text)
        assert unrounded.is_valid(Fraction(text)), (schema, text)
        assert math.isfinite(float(text)) or "e" not in text.lower(), (schema, text)
    for value in values:
        if isinstance(value, int) or schema["type"] == "number":
            valid = rounded.is_valid(value) and unrounded.is_valid(exact(value))
            assert dfa.accepts(json.dumps(value)) == valid, (schema, value)


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_bounds_hold_exactly_and_in_float64(kind):
    rng = random.Random(0)
    for _ in range(150):
        ends = sorted(rng.choice(BOUNDS) * rng.choice([1, 1, -1]) for _ in range(2))
        keys = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
        bounds = {key: end for key, end in zip(keys, ends, strict=True) if rng.random() < 0.8}
        check_both_ways({"type": kind, **bounds}, ORDINARY)


@pytest.mark.parametrize(
    ("kind", "step"), list(itertools.product(["integer", "number"], [1, 3, 20, 2.5, 0.25]))
)
def test_multiples(kind, step):
    values = [*range(-30, 130), *(count / 8 for count in range(-40, 90)), 6 * 10**12]
    for bounds in [{}, {"exclusiveMinimum": -5, "maximum": 100}, {"minimum": 1, "maximum": 9}]:
        check_both_ways({"type": kind, "multipleOf": step, **bounds}, values)


@pytest.mark.parametrize("step", [0.1, 0.01])
def test_decimal_steps_keep_what_validators_accept(step):
    values = [count / 100 for count in range(-10, 2100)]
    check_both_ways({"type": "number", "multipleOf": step, "minimum": 0, "maximum": 20}, values)
    check_both_ways({"type": "integer", "multipleOf": step}, range(1000))


@pytest.mark.parametrize("parts", [5, 10, 100])
def test_prices_need_no_bounds(parts):
    dfa, rng = language(multipleOf=1 / parts), random.Random(0)
    validator = jsonschema.Draft202012Validator({"multipleOf": 1 / parts})
    prices = [rng.randrange(-(10**digits), 10**digits) / parts for digits in range(2, 10) for _ in range(400)]
    accepted = [price for price in prices if dfa.accepts(json.dumps(price))]
    assert all(map(validator.is_valid, accepted))
    assert len(accepted) > 0.9 * sum(map(validator.is_valid, prices))
    check_both_ways({"type": "number", "multipleOf": 1 / parts, "exclusiveMinimum": 0}, [0, 1, 25, 10**6])


@pytest.mark.parametrize("schema", [{"multipleOf": 0.03}, {"multipleOf": 3, "minimum": 1e16}])
def test_steps_that_float64_cannot_keep_are_refused(schema):
    with pytest.raises(jfsm.UnsupportedError, match="multipleOf"):
        language(**schema)


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        ({}, "1e-05 -2.5E3 1e+16 1e-300 -0.0 0.10", "1e999 01 1. .5 +1 1e -"),
        ({"minimum": 0, "maximum": 1}, "1e-05 1.000 0.000085", "8.5e-05 -0 1.0000000000000000001"),
        ({"exclusiveMaximum": 1}, "0.9999999999999999", "0.99999999999999999 1e0"),
        ({"exclusiveMinimum": 0}, "1e-300 0.000001", "1e-400 0.0"),
        ({"minimum": 1e-9, "maximum": 1e-6}, "2.5e-07 1e-09", "1.1e-06 9e-10"),
        ({"maximum": 1.79e308}, "1.79e+308", "1.791e+308"),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**63 - 1), f"{2**63} 1.0 -0"),
    ],
)
def test_spellings(schema, accepted, rejected):
    dfa = language(**schema)
    assert [text for text in f"{accepted} {rejected}".split() if dfa.accepts(text)] == accepted.split()


def test_huge_bounds_take_few_states():
    assert language(minimum=-1.7976931348623157e308, maximum=1.7976931348623157e308).states < 150


def test_excluding_removes_every_spelling():
    dfa = excluding(language(), [Fraction(value) for value in ("0", "0.1", "-100", str(2**53 - 1))], Budget())
    gone = "0 -0.0 0.10 1e-1 1.0E-01 0.10000000000000000001 0.099999999999999999999 -100 -1e2 -100.0"
    kept = f"1 100 -0.1 0.11 1e-300 -101 {2**53 - 2} {2**53}"
    assert [text for text in f"{gone} {kept}".split() if dfa.accepts(text)] == kept.split()
