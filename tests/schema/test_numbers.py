import decimal
import itertools
import json
import math
import random
from decimal import Decimal
from fractions import Fraction

import jsonschema
import pytest

import jfsm
from jfsm.automata.core.budget import Budget
from jfsm.schema.languages.numbers import Endpoint, excluding, number_language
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
        return Endpoint(exact(schema[key]), key == exclusive) if key in schema else None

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


def is_multiple(text, step):
    with decimal.localcontext(prec=400):
        return Decimal(text) % Decimal(repr(step)) == 0


def test_every_price_is_allowed():
    prices = jfsm.json_schema({"type": "number", "multipleOf": 0.01, "minimum": 0, "maximum": 100})
    assert all(prices.accepts(json.dumps(cents / 100)) for cents in range(10_001))
    assert all(map(prices.accepts, ["19.99", "19.90", "19.900", "19"]))
    assert not any(map(prices.accepts, ["19.991", "100.01", "-0.01"]))


@pytest.mark.parametrize("step", [0.1, 0.01, 0.03, 0.35, 1.1, 1e-6, 1e-18, 0.0625, 30, 12.34])
@pytest.mark.parametrize(
    "bounds", [{}, {"exclusiveMinimum": 0}, {"minimum": -7, "maximum": 7}], ids=["free", "positive", "small"]
)
def test_multiples_are_those_of_exact_decimals(step, bounds):
    dfa, rng = language(multipleOf=step, **bounds), random.Random(0)
    in_range = jsonschema.Draft202012Validator(bounds).is_valid
    for _ in range(200):
        count = rng.randint(-(size := 10 ** rng.randint(0, 10)), size)
        for value in Decimal(repr(step)) * count, Decimal(count).scaleb(-rng.randint(0, 7)):
            text = f"{value:f}"
            assert dfa.accepts(text) == (is_multiple(text, step) and in_range(value)), text
    for text in samples(dfa, 40, lengths=(1, 3, 8, 25)):
        assert in_range(Decimal(text)), text
        assert is_multiple(text, step), text
        assert is_multiple(repr(json.loads(text)), step), text


@pytest.mark.parametrize("step", [0.1, 0.03, 2.5, 7])
def test_whole_multiples_have_any_size(step):
    dfa = language(type="integer", multipleOf=step, minimum=1e16)
    for value in range(10**30, 10**30 + 50):
        assert dfa.accepts(str(value)) == is_multiple(str(value), step)


@pytest.mark.parametrize("step", [0.01, 0.03, 2.5, 2.0, 3])
def test_listed_and_negated_multiples_are_exact_too(step):
    values = [*range(-9, 10), 19.99, 0.07, 0.3, 0.005, 7.5, -0.21]
    multiples = [value for value in values if is_multiple(repr(value), step)]
    others = [value for value in values if value not in multiples]
    for kind in {"type": "number"}, {"enum": values}:
        for rule, wanted in ({"multipleOf": step}, multiples), ({"not": {"multipleOf": step}}, others):
            automaton = jfsm.json_schema(kind | rule)
            assert [value for value in values if automaton.accepts(json.dumps(value))] == wanted


def test_a_step_of_many_digits_needs_bounds():
    with pytest.raises(jfsm.UnsupportedError, match="multipleOf"):
        language(multipleOf=3.14159)
    dfa = language(multipleOf=3.14159, minimum=-10, maximum=100)
    assert [dfa.accepts(text) for text in ("-9.42477", "31.41590", "0", "3.1416")] == [True] * 3 + [False]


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
