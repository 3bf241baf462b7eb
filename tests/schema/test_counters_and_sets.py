"""Bounds, orders of keys, distinct items and depth, through token tables, against `jsonschema`."""

import json
import random

import pytest

import jfsm
from tests.schema.walks import ROWS, VOCABULARY, loads, random_texts, validator_of, verdicts

KEYS = ["a", "b", "ab", "abab", "é", "aé", "", 'a"']
TEXTS = ["", "a", "b", "ab", "aa", "é", "aé", '"', "a\n", "abab", "aaaaaaa", "aaaaaaaa"]
SCALARS = [
    {"type": "string"},
    {"type": "string", "maxLength": 1},
    {"type": "string", "minLength": 2, "maxLength": 7},
    {"type": "string", "pattern": "a[bé]", "maxLength": 3},
    {"type": "integer"},
    {"type": "integer", "minimum": 0, "maximum": 120},
    {"type": ["integer", "boolean", "null"], "minimum": 1, "maximum": 12},
    {"enum": ["a", "ab", "é", "aé", 1, 12, None]},
]


def bounded_schema(rng, depth=2):
    """One of which jfsm leaves no valid document out."""
    kind = rng.random() if depth else 1
    if kind < 0.45:
        keys = rng.sample(KEYS, rng.randint(1, 5))
        members = {key: {"$ref": "#"} if rng.random() < 0.1 else bounded_schema(rng, depth - 1) for key in keys}
        required = [key for key in keys if "$ref" not in members[key] and rng.random() < 0.4]
        others = rng.choice([False, False, rng.choice(SCALARS)])
        sizes = [{}, {}, {}, {"maxProperties": len(required) + 1}, {} if others else {"minProperties": len(keys) // 2}]
        return {"type": "object", "properties": members, "required": required, "additionalProperties": others} | rng.choice(sizes)
    if kind < 0.8:
        items = rng.choice([{"items": bounded_schema(rng, depth - 1)}, {"items": rng.choice(SCALARS), "uniqueItems": True}])
        return {"type": "array", "minItems": rng.choice([0, 0, 1, 3]), **items} | rng.choice([{}, {"maxItems": 3}])
    if kind < 0.9:
        return {"anyOf": [bounded_schema(rng, depth - 1), rng.choice(SCALARS)]}
    return rng.choice(SCALARS)


def near_valid(schema, root, rng, depth=0):
    """A value in which an object is a tuple of pairs, so that a key may come twice."""
    schema = root if "$ref" in schema else schema
    if "anyOf" in schema:
        return near_valid(rng.choice(schema["anyOf"]), root, rng, depth)
    if schema.get("type") == "object":
        members, others = schema["properties"], schema["additionalProperties"]
        keys = [key for key in members if rng.random() < (0.97 if key in schema["required"] else 0.5 / (1 + depth))]
        keys += rng.sample([*keys, "x"], 1) if rng.random() < 0.15 else []
        keys = rng.sample(keys, len(keys)) if rng.random() < 0.6 else keys
        return tuple((key, near_valid(members.get(key, others or SCALARS[0]), root, rng, depth + 1)) for key in keys)
    if schema.get("type") == "array":
        count = max(schema["minItems"] + rng.choice([-1, 0, 0, 0, 1, 2]), 0)
        return [near_valid(schema["items"], root, rng, depth + 1) for _ in range(count)]
    values, validator = [*TEXTS, 0, 1, 2, 10, 12, 100, 120, 121, True, None], validator_of(schema)
    return rng.choice(values if rng.random() < 0.03 else list(filter(validator.is_valid, values)))


def written(value, indent, level=1):
    if not isinstance(value, tuple | list):
        return json.dumps(value, ensure_ascii=False)
    is_object = isinstance(value, tuple)
    entries = [
        f"{written(each[0], indent)}: {written(each[1], indent, level + 1)}" if is_object else written(each, indent, level + 1)
        for each in value
    ]
    line = "\n" + "  " * level if indent and entries else ""
    return "[{"[is_object] + line + f",{line or ' '}".join(entries) + line[:-2] + "]}"[is_object]


def keeps_order(value, schema, root, order):
    """Whether no declared key comes twice, and the keys come as `key_order` says. The value is valid."""
    schema = root if "$ref" in schema else schema
    if "anyOf" in schema:
        return keeps_order(value, schema["anyOf"][0], root, order)
    if isinstance(value, list):
        return all(keeps_order(item, schema["items"], root, order) for item in value)
    if not isinstance(value, dict):
        return True
    members = schema["properties"]
    declared = [key for key in value.written if key in members]
    ordered = {"any": [], "required": [key for key in declared if key in schema["required"]], "declared": value.written}
    places = [[*members, key].index(key) for key in ordered[order]]
    return (
        len(set(declared)) == len(declared)
        and places == sorted(places)
        and all(keeps_order(value[key], members[key], root, order) for key in declared)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seeds", [range(30), range(30, 60)])
def test_a_table_allows_just_the_valid_documents_and_has_no_dead_end(seeds):
    counts = {"sampled": 0, "valid": 0, "invalid": 0}
    for seed in seeds:
        rng = random.Random(seed)
        schema, order = bounded_schema(rng), rng.choice(["required", "required", "any", "any", "declared"])
        indent, validator = seed % 5 == 0, validator_of(schema)
        whitespace = "indented" if indent else "default"
        with jfsm.limits(stack_depth=8):
            constraint = jfsm.json_schema(schema, dialect="json-schema", key_order=order, whitespace=whitespace)
            table = jfsm.compile(constraint, VOCABULARY)

        def is_right(text):
            value = loads(text)
            return validator.is_valid(value) and keeps_order(value, schema, schema, order)  # noqa: B023

        for text in random_texts(table):
            assert is_right(text), (seed, text)
            counts["sampled"] += 1
        texts = [written(near_valid(schema, schema, rng), indent) for _ in range(ROWS)]
        # Parsers disagree on an undeclared key that comes twice.
        texts = [text for text in texts if text.count('"x"') < 2]
        for text, verdict in zip(texts, verdicts(table, texts, rng), strict=True):
            assert verdict == constraint.accepts(text) == is_right(text), (seed, text)
            counts["valid" if verdict else "invalid"] += 1
    assert min(counts.values()) > 200, counts
