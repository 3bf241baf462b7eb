"""Bounds, orders of keys, distinct items and depth, through token tables, against `jsonschema`."""

import dataclasses
import itertools
import json
import pathlib
import pickle
import random
import re

import jax
import numpy as np
import pydantic
import pytest

import jfsm
from jfsm.tokens import file_format
from jfsm.tokens.host_frames import arrays_of
from tests.schema.walks import PIECES, ROWS, VOCABULARY, loads, random_texts, validator_of, verdicts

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
        members = {
            key: {"$ref": "#"} if rng.random() < 0.1 else bounded_schema(rng, depth - 1) for key in keys
        }
        required = [key for key in keys if "$ref" not in members[key] and rng.random() < 0.4]
        others = rng.choice([False, False, rng.choice(SCALARS)])
        sizes = [
            {},
            {},
            {},
            {"maxProperties": len(required) + 1},
            {} if others else {"minProperties": len(keys) // 2},
        ]
        return {
            "type": "object",
            "properties": members,
            "required": required,
            "additionalProperties": others,
        } | rng.choice(sizes)
    if kind < 0.8:
        items = rng.choice(
            [{"items": bounded_schema(rng, depth - 1)}, {"items": rng.choice(SCALARS), "uniqueItems": True}]
        )
        return {"type": "array", "minItems": rng.choice([0, 0, 1, 3]), **items} | rng.choice(
            [{}, {"maxItems": 3}]
        )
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
        keys = [
            key
            for key in members
            if rng.random() < (0.97 if key in schema["required"] else 0.5 / (1 + depth))
        ]
        keys += rng.sample([*keys, "x"], 1) if rng.random() < 0.15 else []
        keys = rng.sample(keys, len(keys)) if rng.random() < 0.6 else keys
        return tuple(
            (key, near_valid(members.get(key, others or SCALARS[0]), root, rng, depth + 1)) for key in keys
        )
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
        f"{written(each[0], indent)}: {written(each[1], indent, level + 1)}"
        if is_object
        else written(each, indent, level + 1)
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
    ordered = {
        "any": [],
        "required": [key for key in declared if key in schema["required"]],
        "declared": value.written,
    }
    places = [[*members, key].index(key) for key in ordered[order]]
    return (
        len(set(declared)) == len(declared)
        and places == sorted(places)
        and all(keeps_order(value[key], members[key], root, order) for key in declared)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seeds", [range(20), range(20, 40)])
@pytest.mark.usefixtures("optimised")
def test_a_table_allows_just_the_valid_documents_and_has_no_dead_end(seeds):
    counts = {"sampled": 0, "valid": 0, "invalid": 0}
    for seed in seeds:
        rng = random.Random(seed)
        schema, order = bounded_schema(rng), rng.choice(["required", "required", "any", "any", "declared"])
        indent, validator = seed % 5 == 0, validator_of(schema)
        whitespace = "indented" if indent else "default"
        with jfsm.limits(stack_depth=8):
            constraint = jfsm.json_schema(
                schema, dialect="json-schema", key_order=order, whitespace=whitespace
            )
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
    assert min(counts.values()) > 120, counts


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
TREE = {"type": "object", "properties": {"name": STRING, "parts": {"type": "array", "items": {"$ref": "#"}}}}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def tree(depth):
    return {"name": "x"} if not depth else {"parts": [tree(depth - 1)], "name": ""}


def check(constraint, accepted, rejected, indent=None):
    texts = [
        each if isinstance(each, str) else json.dumps(each, indent=indent, ensure_ascii=False)
        for each in accepted + rejected
    ]
    expected = [True] * len(accepted) + [False] * len(rejected)
    assert list(map(constraint.accepts, texts)) == expected
    assert verdicts(jfsm.compile(constraint, VOCABULARY), texts, random.Random(0)) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        (
            array(STRING | {"maxLength": 2000}, maxItems=50),
            [["é" + "a" * 1999], ["a"] * 50],
            [["é" + "a" * 2000], ["a"] * 51],
        ),
        (STRING | {"maxLength": 65_536}, [f'"{"a" * 65_536}"'], [f'"{"a" * 65_537}"']),
        (TREE, [tree(6), tree(12)], [{"parts": [tree(6) | {"name": 1}]}]),
        (array(INTEGER, uniqueItems=True), [[1, 2], [*range(64)]], [[1, 1], [*range(63), 7]]),
        (array(STRING, uniqueItems=True, minItems=2), [["a", "b"]], [["a", "a"], ["a"]]),
        (
            array({"type": "number"}, uniqueItems=True),
            [[1, 1.5, -1.5, 0.1]],
            [[1, 1.0], [1.5, 1.5], "[0, -0]"],
        ),
        (
            array({"enum": [f"v{n}" for n in range(100)]}, uniqueItems=True),
            [[f"v{n * 77 % 100}" for n in range(100)]],
            [[f"v{n * 76 % 99}" for n in range(100)]],
        ),
    ],
)
def test_the_schemas_own_bounds_hold(schema, accepted, rejected, indent):
    check(
        jfsm.json_schema(schema, whitespace="indented" if indent else "default"), accepted, rejected, indent
    )


@pytest.mark.parametrize("key_order", ["required", "any"])
def test_an_object_may_have_hundreds_of_keys(key_order):
    keys = [f"k{n}" for n in range(150)]
    schema = {"type": "object", "properties": dict.fromkeys(keys, INTEGER), "required": keys[:70]}
    whole = dict.fromkeys(keys[:69:-1] + keys[:70], 1)
    twice = json.dumps(whole).replace("k100", "k149")
    check(jfsm.json_schema(schema, key_order=key_order), [whole], [twice, dict.fromkeys(keys[1:], 1)])


def test_a_ring_of_definitions():
    ring = {f"d{n}": array({"$ref": f"#/$defs/d{(n + 1) % 100}"}) for n in range(100)}
    constraint = jfsm.json_schema({"$ref": "#/$defs/d0", "$defs": ring})
    check(constraint, ["[" * 60 + "]" * 60], ["[[1]]"])
    assert constraint.accepts("[" * 250 + "]" * 250)


def test_definitions_that_are_used_many_times_are_written_once():
    levels = {f"l{n}": array(False, prefixItems=[{"$ref": f"#/$defs/l{n + 1}"}] * 4) for n in range(12)}
    constraint = jfsm.json_schema({"$ref": "#/$defs/l0", "$defs": levels | {"l12": {"type": "null"}}})
    check(constraint, ["[" * 12 + "null" + "]" * 12], ["[" * 13 + "]" * 13])


def test_pydantic_types_keep_their_bounds():
    class Page(pydantic.BaseModel):
        tags: set[str] = set()
        link: pydantic.HttpUrl

    page = {"link": "https://example.com/" + "a" * 280, "tags": ["b", "a"]}
    check(jfsm.json_schema(Page), [page], [page | {"tags": ["a", "a"]}, {"link": page["link"] + "a" * 1800}])


@pytest.mark.parametrize(
    ("item", "earlier", "masked"),
    [
        (STRING | {"maxLength": 4}, ["xabc", "xbb"], "abc"),
        (
            STRING | {"pattern": "^x[a-k]{3}$"},
            ["xabc", *(f"xbb{last}" for last in "abcdefghijk")],
            "abc|bb.?",
        ),
    ],
)
def test_a_token_that_uses_up_an_items_choices_must_not_repeat_it(item, earlier, masked):
    words = ["".join(letters) for size in (2, 3) for letters in itertools.product("abcdefghijk", repeat=size)]
    vocabulary = jfsm.Vocabulary([None, *PIECES[:256], *map(str.encode, words)], eos_ids=0)
    table = jfsm.compile(jfsm.json_schema(array(item, uniqueItems=True)), vocabulary)
    state = table.init(1)
    for byte in json.dumps([*earlier, "x"]).encode()[:-2]:
        state = table.advance(state, [1 + byte])
    expected = [not re.fullmatch(masked, word) for word in words]
    every = jax.tree.map(lambda leaf: leaf.repeat(len(words), axis=0), state)
    assert table._frames.items.tests_tokens
    assert table.allowed(state)[0, 257:].tolist() == expected
    assert (table.distance(table.advance(every, 257 + np.arange(len(words)))) < 1 << 30).tolist() == expected
    for token in 257 + words.index("cde"), *(1 + byte for byte in b'","xcd'):
        state = table.advance(state, [token])
    assert table.allowed(state)[0, 1 + ord("d") : 1 + ord("g")].tolist() == [True, False, True]


def test_set_operations_unroll_what_is_small_and_name_the_option_for_the_rest():
    small = jfsm.json_schema({"properties": {"a": {"const": 1}, "b": {"const": 2}}}, whitespace="compact")
    texts = ["{}", '{"a":1}', '{"b":2}', '{"a":1,"b":2}', '{"b":2,"a":1}']
    assert small == jfsm.choice(texts)
    assert hash(small) == hash(jfsm.choice(texts))
    assert small - jfsm.regex(".*b.*") == jfsm.choice(texts[:2])
    assert "<svg" in small._repr_svg_()
    pairs = jfsm.json_schema(array({"enum": [1, 12]}, uniqueItems=True), whitespace="compact")
    assert pairs == jfsm.choice(["[]", "[1]", "[12]", "[1,12]", "[12,1]"])
    for constraint in small, pairs:
        dense, flat = (
            jfsm.compile(each, VOCABULARY).dense() for each in (constraint, constraint & jfsm.regex(".*"))
        )
        states = {(dense.start, flat.start)}
        while (
            more := {
                pair
                for a, b in states
                for pair in zip(dense.next_state[a].tolist(), flat.next_state[b].tolist(), strict=True)
            }
        ) - states:
            states |= more
        assert all((dense.allow[a] == flat.allow[b]).all() for a, b in states)

    wide = jfsm.json_schema({"properties": dict.fromkeys("abcdefghijklmnopqrstuvwxyz", STRING)})
    assert {wide: 1}[wide] == 1
    assert repr(wide).startswith("Automaton(")
    with jfsm.limits(max_work=300_000):
        for operation in lambda: ~wide, lambda: wide.fingerprint, jfsm.compile(wide, VOCABULARY).dense:
            with pytest.raises(jfsm.LimitError, match='key_order="declared"'):
                operation()
    endless = jfsm.json_schema(TREE)
    for operation in (
        lambda: endless & small,
        lambda: small & endless,
        lambda: endless == jfsm.json_schema(TREE, key_order="declared") | endless,
        lambda: endless.fingerprint,
    ):
        with pytest.raises(jfsm.UnsupportedError, match="max_depth="):
            operation()
    with pytest.raises(jfsm.UnsupportedError, match="max_depth="):
        jfsm.compile(jfsm.json_schema(array({"$ref": "#"})), VOCABULARY).dense()
    assert jfsm.json_schema(TREE, max_depth=1) - small != small


@pytest.mark.slow
def test_every_result_joins():
    nested, tags = (
        jfsm.json_schema(TREE),
        jfsm.json_schema(array(STRING | {"maxLength": 3}, uniqueItems=True)),
    )
    long = jfsm.json_schema(
        {"properties": {"name": STRING | {"maxLength": 9000}, "n": INTEGER}, "required": ["n"]}
    )
    deep = json.dumps(tree(9))
    check(
        nested | tags | long | jfsm.literal("none"),
        [deep, ["a", "b"], {"name": "", "n": 1}, "none"],
        [["a", "a"], {"parts": [], "n": 1}],
    )
    check(
        jfsm.until(": ") + long + tags.optional(), ['x: {"n": 1}["a"]', ': {"n": 1}'], ['x: {"n": 1, "n": 1}']
    )
    check(long.repeat(1, 2, sep="\n"), ['{"n": 1}\n{"n": 2}'], ['{"n": 1}\n{"n": 2}\n{"n": 3}'])
    check(jfsm.from_gbnf('root ::= "(" root? ")"') + nested, [f"(()){deep}"], [f"((){deep}"])
    # Here the text before the value may hold braces too.
    check(jfsm.regex("[{a]*") + nested, [f"{{a{{{deep}"], ['{{"name": "", "name": ""}'])
    pair = jfsm.json_schema({"properties": {"a": INTEGER, "b": INTEGER}})
    assert isinstance(pair + tags, jfsm.Automaton)
    check(jfsm.regex("[{a]*") + pair, ['{{"b": 1, "a": 2}'], ['{{"b": 1, "b": 2}'])
    check(pickle.loads(pickle.dumps(nested)) | long, [deep, {"n": 1}], [{"n": ""}])


def test_explain_names_the_first_character_of_a_repeat():
    constraint = jfsm.json_schema(
        {"properties": {"name": STRING | {"maxLength": 2}, "note": STRING, "tree": TREE}}
    )
    assert constraint.explain('{"name": "", "name"').endswith("found 'a', expected 'ote\":'.")
    assert constraint.explain('{"name": "abc').endswith("found 'c', expected '\"'.")


# Never write it again: it stands for the files that users hold.
FORMAT_4 = pathlib.Path(__file__).parents[1] / "tokens" / "format-4.safetensors"
SAVED = {
    "type": "object",
    "properties": {
        "a": STRING | {"maxLength": 2},
        "b": array(INTEGER, uniqueItems=True, maxItems=3),
        "ab": {},
    },
    "required": ["b"],
}
KEPT = ['{"b": [1, 12], "a": "aé"}', '{"ab": [[{}]], "b": []}']
LOST = ['{"a": ""}', '{"b": [1, 1]}', '{"b": [1, 2, 3, 4]}', '{"b": [], "a": "aaa"}', '{"b": [], "b": []}']


def test_a_saved_table_of_format_4_opens_and_stacks(tmp_path):
    others = [None, jfsm.regex("ab*"), jfsm.json_schema(TREE), jfsm.from_gbnf('root ::= "[" root* "]"')]
    jfsm.stack(
        [*others, jfsm.json_schema(array(STRING, uniqueItems=True)), jfsm.TokenFSM.load(FORMAT_4)], VOCABULARY
    ).save(tmp_path / "all")
    stacked, rng = jfsm.TokenFSM.load(tmp_path / "all"), random.Random(0)
    for table in jfsm.TokenFSM.load(FORMAT_4), stacked[5]:
        assert verdicts(table, KEPT + LOST, rng) == [True] * len(KEPT) + [False] * len(LOST)
        assert all(map(validator_of(SAVED).is_valid, map(loads, random_texts(table))))
    texts = ["ab", "abb", json.dumps(tree(3)), "[[][]]", '["a", "b"]', KEPT[0]]
    assert (
        verdicts(stacked[np.arange(ROWS) % 6], texts + texts[1:] + texts[:1], rng) == [True] * 7 + [False] * 5
    )


@pytest.mark.parametrize("part", ["registers", "items"])
def test_registers_and_items_that_point_nowhere_are_refused(part, tmp_path):
    header, table = file_format.read(FORMAT_4)
    own = getattr(table.frames, part)
    for name, array in arrays_of(own).items():
        holds_bits = name in ("key_sets", "keys", "token_hash")
        for wrong in [array[:0], *[array * 0 - 9] * (not holds_bits)]:
            frames = dataclasses.replace(table.frames, **{part: dataclasses.replace(own, **{name: wrong})})
            file_format.write(tmp_path / "table", header, dataclasses.replace(table, frames=frames))
            with pytest.raises(jfsm.Error, match="is damaged"):
                jfsm.TokenFSM.load(tmp_path / "table")


def test_a_row_of_a_stack_keeps_its_own_reserve_for_distinct_items():
    schemas = array(INTEGER, uniqueItems=True, minItems=3), array({"type": "number"}, uniqueItems=True)
    stacked = jfsm.stack(map(jfsm.json_schema, schemas), VOCABULARY)
    assert random_texts(stacked[0]) == random_texts(jfsm.compile(jfsm.json_schema(schemas[0]), VOCABULARY))


def test_distinct_items_that_the_vocabulary_cannot_spell_are_refused():
    vocabulary = jfsm.Vocabulary([None, *(bytes([byte]) for byte in b'[]", ab')], eos_ids=0)
    with pytest.raises(jfsm.UnsupportedError, match="`uniqueItems` needs a token"):
        jfsm.compile(jfsm.json_schema(array({"enum": ["a", "b", "c"]}, uniqueItems=True)), vocabulary)
    for items in STRING, {"enum": ["a", "b"]}:
        assert jfsm.compile(jfsm.json_schema(array(items, uniqueItems=True)), vocabulary).nbytes


@pytest.mark.filterwarnings("error")
def test_distinct_listed_items_hold_in_a_union_and_a_join_says_what_it_loses():
    first, second = (array({"enum": list(values)}, uniqueItems=True, minItems=2) for values in ("ab", "bcd"))
    for union in (
        jfsm.json_schema({"anyOf": [first, second]}),
        jfsm.json_schema(first) | jfsm.json_schema(second),
    ):
        check(union, [["b", "a"], ["d", "b", "c"]], [["a", "c"], ["b", "b"], ["b"]])
    with pytest.warns(UserWarning, match="The join leaves out.*uniqueItems"):
        joined = jfsm.json_schema(array(STRING, uniqueItems=True)) | jfsm.json_schema(array({"const": "a"}))
    assert (joined + jfsm.literal(".")).accepts('["b"].')


def test_schemas_that_differ_in_a_short_text_compare_without_unrolling():
    wide = [
        {"properties": dict.fromkeys("abcdefghijklmnopqrstuvwxyz", STRING), "required": [key]} for key in "ab"
    ]
    found = list(map(jfsm.json_schema, [*wide, TREE, array(STRING, uniqueItems=True), INTEGER]))
    with jfsm.limits(max_work=1):
        assert [found.index(each) for each in found[1:]] == [1, 2, 3, 4]
