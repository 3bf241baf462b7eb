"""Each keyword and option, on documents whose verdicts are written by hand."""

import gc
import json
import warnings

import pytest

import jfsm
from jfsm import _progress
from jfsm.grammars import pushdown_of

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
TREE = {"type": "array", "items": {"$ref": "#"}}


def record(*required, **members):
    return {"type": "object", "properties": members, "required": list(required)}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def check(schema, accepted, rejected, **options):
    automaton = jfsm.json_schema(schema, **options)
    assert [text for text in accepted if not automaton.accepts(text)] == []
    assert [text for text in rejected if automaton.accepts(text)] == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        (True, ["null", '{"a": [1, {}]}'], ["", "nul", "[1,]"]),
        (STRING, ['"é🦊"', r'"\n\""'], ['"\n"', r'"\u00e9"', '"']),
        ({**STRING, "pattern": "^[xy]+$", "maxLength": 4}, ['"xyxy"'], ['"xyxyx"', '"xz"', '""']),
        ({**STRING, "pattern": "on|off"}, ['"on"', '"ion"'], ['"on', '"of"']),
        ({**STRING, "minLength": 2, "maxLength": 2}, [r'"🦊\n"'], ['"🦊"', r'"\n"', '"abc"']),
        ({**STRING, "format": "date", "maxLength": 9999}, ['"2024-02-29"'], ['"2023-02-29"']),
        ({**INTEGER, "multipleOf": 3}, ["-12", "0"], ["13", "3.5"]),
        ({**INTEGER, "not": {"multipleOf": 3}}, ["-13", "1"], ["12", "0", "-0"]),
        ({"type": "number", "minimum": -2, "maximum": 2}, ["-0.25", "2"], ["2.01", "-3"]),
        ({**DRAFT_4, **INTEGER, "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
        ({"enum": [1, True, "a", [None], {"b": 2}], "not": {"const": 1}}, ["true", '{"b": 2}'], ["1", "[]"]),
        (
            record("b", a=INTEGER, b=STRING),
            ['{"b":""}', '{"a": 1, "b": ""}'],
            ['{"a": 1}', '{"b": "", "c": 1}'],
        ),
        ({**record(), "patternProperties": {"^x": INTEGER}}, ['{"x1": 1}'], ['{"x1": ""}', '{"y": 1}']),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, ['{"a": 1}'], ['{"ab": 1}']),
        (
            {"type": "object", "minProperties": 1, "maxProperties": 1},
            ['{"a": 1}'],
            ["{}", '{"a": 1, "b": 2}'],
        ),
        (
            {**record(a=INTEGER, b=INTEGER), "dependentRequired": {"a": ["b"]}},
            ['{"b": 1}', '{"a": 1, "b": 1}'],
            ['{"a": 1}'],
        ),
        (array(INTEGER, minItems=1, maxItems=2), ["[1]", "[1, 2]"], ["[]", "[1, 2, 3]"]),
        (array(False, prefixItems=[INTEGER, STRING]), ["[1]", '[1, ""]'], ['[""]', '[1, "", 1]']),
        ({**DRAFT_4, **array([INTEGER], additionalItems=STRING)}, ['[1, ""]'], ["[1, 1]"]),
        (array({"enum": [1, 1.0, "a"]}, uniqueItems=True), ['["a", 1]'], ["[1, 1]", "[1, 1.0]"]),
        (array(INTEGER, contains={"const": 7}, maxContains=1), ["[1, 7, 2]"], ["[1]", "[7, 7]"]),
        (
            {"allOf": [record(a=INTEGER)], "unevaluatedProperties": STRING},
            ['{"a": 1, "b": ""}'],
            ['{"a": ""}', '{"b": 1}'],
        ),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 2}]}, ["1", "2.5"], ["2", "3.0", "1.5"]),
        (
            {**record(a=INTEGER, b=INTEGER), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            ['{"a": 1}', '{"b": 1}'],
            ["{}", '{"a": 1, "b": 1}'],
        ),
        (
            {**record("k", k=STRING), "if": record(k={"const": "n"}), "then": record("v", v=INTEGER)},
            ['{"k": "n", "v": 1}', '{"k": "m"}'],
            ['{"k": "n"}'],
        ),
        ({"$ref": "#here", "maximum": 3, "$defs": {"a": {"$anchor": "here", **INTEGER}}}, ["3"], ["4", '""']),
        ({"$id": "urn:a", "$ref": "urn:b", "$defs": {"b": {"$id": "urn:b", **INTEGER}}}, ["3"], ['""']),
    ],
)
def test_keywords(schema, accepted, rejected):
    check(schema, accepted, rejected)


def test_whitespace_is_bounded_and_is_an_option():
    schema, value = record(a=array(INTEGER), b=record()), {"a": [1, 2], "b": {}}
    spaced, compact = json.dumps(value), json.dumps(value, separators=(",", ":"))
    indented = json.dumps(value, indent=2)
    check(schema, [spaced, compact], [indented, spaced + "\n", " " + spaced, spaced.replace(" ", "  ")])
    check(schema, [compact], [spaced, indented], whitespace="compact")
    check(schema, [indented], [spaced, compact], whitespace="indented")


def test_key_order_is_an_option():
    schema = record("a", "c", a=INTEGER, b=INTEGER, c=INTEGER)
    declared, moved, swapped, twice = (
        "{" + ", ".join(f'"{key}": 1' for key in keys) + "}" for keys in ("abc", "acb", "cba", "babc")
    )
    check(schema, [declared], [moved, swapped, twice], key_order="declared")
    check(schema, [declared, moved], [swapped, twice])
    check(
        schema, [declared, moved, swapped], [twice, '{"c": 1}', '{"a": 1, "c": 1, "a": 1}'], key_order="any"
    )


def test_a_union_with_too_many_orders_is_named_and_keeps_some():
    keys = dict.fromkeys("abcdefghijkl", INTEGER)
    schema = {"anyOf": [record(*keys, tag, **keys, **{tag: STRING}) for tag in "xy"]}
    text = json.dumps({**dict.fromkeys(keys, 1), "y": ""})
    with pytest.warns(UserWarning, match=r"keys \['a', 'b', .* has key_order=\"required\""):
        check(schema, [text], [text.replace('"a": 1, "b"', '"b": 1, "a"')], key_order="any")


def test_a_negation_over_many_optional_keys_compiles():
    wide = record(**{f"k{n}": {"type": ["string", "null"]} for n in range(24)})
    with pytest.warns(UserWarning, match='key_order="declared"'):
        check(
            {**wide, "not": record(**dict.fromkeys(wide["properties"], STRING))},
            ['{"k2": "", "k9": null}'],
            ['{"k2": ""}'],
        )


def test_an_undeclared_key_never_stands_in_for_a_declared_one():
    rejected = ['{"a": ""}', '{"a": 1, "a": ""}', r'{"a": 1, "\u0061": ""}']
    check(record(a=INTEGER), ['{"a": 1, "ab": "", "": []}'], rejected, additional_properties=True)


def test_properties_and_items_imply_a_type_by_default():
    loose = {"properties": {"a": {"items": INTEGER}}}
    check(loose, ['{"a": [1]}'], ["1", '""', "[]", '{"a": 1}'])
    check(loose, ["1", "[]", '{"a": 1}'], ['{"a": [""]}'], additional_properties=True)
    check({"anyOf": [loose, STRING, {"const": 1}]}, ["{}", '""', "1"], ["2"])
    check({"allOf": [loose, {"type": ["object", "null"]}]}, ["{}", "null"], ["1"])
    check({**loose, "not": {"type": "object"}}, ["1"], ["{}"])


def test_a_repeated_key_does_not_meet_a_count():
    schema = {**record(a=INTEGER), "additionalProperties": INTEGER, "minProperties": 2}
    with pytest.warns(UserWarning, match="`minProperties` at #/minProperties"):
        check(schema, ['{"a": 1, "b": 2}'], ['{"b": 1, "b": 2}', '{"a": 1, "a": 2}'])


def test_depths_are_options():
    check(TREE, ["[[], []]"], ["[[[]]]"], max_depth=1)
    check({}, ["[[[[1]]]]"], ["[[[[[]]]]]"], max_free_depth=4)
    check({}, ["1"], ["[]"], max_free_depth=0)


@pytest.mark.filterwarnings("error")
def test_a_bound_is_lowered_only_if_the_caller_asks():
    schema = record(a={**STRING, "maxLength": 100_000}, b=array(INTEGER, maxItems=10**8))
    check(schema, [json.dumps({"a": "x" * 100_000, "b": [1] * 999})], [json.dumps({"a": "x" * 100_001})])
    check(
        schema,
        ['{"a": "xx", "b": [1, 2, 3]}'],
        ['{"a": "xxx"}', '{"b": [1, 2, 3, 4]}'],
        max_length=2,
        max_items=3,
    )


@pytest.mark.filterwarnings("error")
def test_a_union_keeps_the_bounds_of_each_branch():
    branches = [
        record("k", k={"const": n}, s={**STRING, "maxLength": n}, a=array(INTEGER, maxItems=n))
        for n in (2, 4)
    ]
    texts = [
        json.dumps({key: value, "k": k})
        for k in (2, 4)
        for n in (k, k + 1)
        for key, value in (("s", "x" * n), ("a", [1] * n))
    ]
    check({"anyOf": branches}, texts[:2] + texts[4:6], texts[2:4] + texts[6:])


def test_overlapping_unions_of_arrays():
    number = {"type": "number", "multipleOf": 11, "minimum": 100}
    rows = [{"type": "array", "contains": number}, array(number)]
    check({"oneOf": [array(row, contains=row) for row in rows]}, ["[[110, 1]]", "[[]]"], ["[[110]]"])


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected", "reason"),
    [
        (
            array({}, uniqueItems=True),
            ['[1, "1", true]', "[[1]]"],
            ["[1, 1.0]", "[[1], [1]]"],
            "stands alone",
        ),
        (
            array(INTEGER, prefixItems=[INTEGER], uniqueItems=True),
            ["[1]"],
            ["[1, 1]"],
            "beside `prefixItems`",
        ),
        (
            array(INTEGER, maxItems=5000, uniqueItems=True),
            [str([*range(1024)])],
            [str([*range(1025)])],
            "1,024",
        ),
        (
            {"anyOf": [array(INTEGER, uniqueItems=True), array({"enum": [1, 2]})]},
            ["[1, 1]", "[3]"],
            ["[3, 3]"],
            "another array of the same union",
        ),
    ],
)
def test_where_distinct_items_are_narrowed_it_is_said(schema, accepted, rejected, reason):
    with pytest.warns(UserWarning, match=f"`uniqueItems` at #.*{reason}"):
        check(schema, accepted, rejected)


def test_an_optional_part_is_left_out_by_name_and_a_needed_one_is_refused():
    members = {"a/b": {**STRING, "pattern": r"(.)\1"}, "c": INTEGER}
    with pytest.warns(UserWarning, match="`pattern` at #/properties/a~1b/pattern"):
        check(record(**members), ['{"c": 1}'], ['{"a/b": "xx"}', '{"a/b": "xy"}'])
    with pytest.raises(jfsm.UnsupportedError, match="`pattern` at #/properties/a~1b/pattern"):
        jfsm.json_schema(record("a/b", **members))


def test_a_wide_union_of_tagged_records_is_complete():
    options = [record("tag", "v", tag={"const": f"t{n}"}, v={"const": n}) for n in range(60)]
    texts = [json.dumps({"tag": f"t{n}", "v": n}) for n in range(60)]
    check({"oneOf": options}, texts, ['{"tag": "t1", "v": 2}'])


def test_a_long_list_of_titled_constants_is_complete():
    options = [{"const": f"zone {n}", "title": f"Zone {n}"} for n in range(2000)]
    overlapping = [{"enum": ["zone 1", 1, 2]}, {"const": 2.0}, {"const": True}, {**STRING, "pattern": " 2$"}]
    accepted, rejected = ['"zone 1999"', "1", "true"], ['"zone 1"', '"zone 2"', "2", "2.0"]
    check({"oneOf": options + overlapping[:3]}, accepted, rejected[:1] + rejected[2:])
    check({"oneOf": options[:5] + overlapping}, ['"zone 3"', '"x 2"'], rejected)


def test_only_a_slow_build_shows_a_progress_bar(capsys, monkeypatch):
    jfsm.json_schema(INTEGER)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(_progress, "_PATIENCE", -1)
    jfsm.json_schema({**STRING, "minLength": 5001})
    assert "reading the schema" in capsys.readouterr().err


def test_automata_are_equal_by_language_and_combine():
    assert jfsm.json_schema({"type": "boolean"}) == jfsm.regex("true|false")
    assert jfsm.json_schema(array({"const": 1}), whitespace="compact") == jfsm.regex(r"\[(1(,1)*)?\]")
    assert (jfsm.choice(["x="]) + jfsm.json_schema(record())).accepts("x={}")
    assert jfsm.json_schema(False) == jfsm.regex("(?!)")


def test_large_ordinary_schemas_compile():
    vocabulary = jfsm.Vocabulary([None, *(bytes([byte]) for byte in range(256))], eos_ids=0)
    names = jfsm.json_schema({"enum": [f"name {n * 7919}" for n in range(5000)]})
    assert names.accepts('"name 15838"')
    assert not names.accepts('"name 15839"')
    with warnings.catch_warnings(action="error"):
        strings = jfsm.json_schema(record(**{f"s{n}": {**STRING, "maxLength": 200} for n in range(10)}))
    assert strings.accepts(json.dumps({"s9": "é" * 200}, ensure_ascii=False))
    assert not strings.accepts(json.dumps({"s9": "x" * 201}))
    for automaton in names, strings:
        assert jfsm.compile(automaton, vocabulary).nbytes < 64e6


@pytest.mark.parametrize("key_order", ["required", "any", "declared"])
def test_states_grow_linearly_with_properties(key_order):
    def states(size):
        keys = [f"key{n}" for n in range(size)]
        schema = jfsm.json_schema(
            record(*keys[: size // 2], **dict.fromkeys(keys, STRING)), key_order=key_order
        )
        return pushdown_of(schema).dfa.states

    assert states(200) < 12 * states(20)


def nest(depth):
    schema = INTEGER
    for _ in range(depth):
        schema = array(schema, minItems=1)
    return schema


@pytest.mark.parametrize(
    ("schema", "options", "error", "message"),
    [
        ({"$ref": "#"}, {}, jfsm.Error, "leads back to itself"),
        ({"$defs": {"a": {"not": {"$ref": "#"}}}, "$ref": "#/$defs/a"}, {}, jfsm.Error, "back to itself"),
        ({"$ref": "#/$defs/a"}, {}, jfsm.Error, "leads nowhere"),
        ({"$ref": "other.json"}, {}, jfsm.UnsupportedError, "never fetched"),
        ({**TREE, "minItems": 1}, {"max_depth": 9}, jfsm.LimitError, "max_depth=9"),
        (array(record(), uniqueItems=True, minItems=2), {}, jfsm.UnsupportedError, "`uniqueItems` at #/"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, {}, jfsm.UnsupportedError, "drafts 4 to"),
        (record(a={"type": "text"}), {}, jfsm.Error, "not valid at #/properties/a/type"),
        (record(a={"maximum": "2.5"}), {}, jfsm.Error, "#/properties/a/maximum: '2.5' is not of type"),
        ({"type": "object", "not": {"maxProperties": 2}}, {}, jfsm.UnsupportedError, "#/not/maxProperties"),
        ({"required": "a"}, {}, jfsm.Error, "not of type 'array'"),
        ({"minimum": float("nan")}, {}, jfsm.Error, "#/minimum"),
        ({**STRING, "minLength": 10**9}, {}, jfsm.LimitError, "max_work"),
        (array(INTEGER, minItems=10**9), {}, jfsm.LimitError, "max_work"),
        (INTEGER, {"max_items": float("inf")}, jfsm.Error, "max_items must be None or an integer"),
        (INTEGER, {"dialect": "swagger"}, jfsm.Error, "dialect must be"),
        (INTEGER, {"whitespace": "wide"}, jfsm.Error, "whitespace must be"),
        (INTEGER, {"max_depth": -1}, jfsm.Error, "max_depth must be"),
    ],
)
def test_bad_input(schema, options, error, message):
    with pytest.raises(error, match=message):
        jfsm.json_schema(schema, **options)


def test_deep_nests():
    check(nest(50), ["[" * 50 + "1" + "]" * 50], ["[1]"])
    for schema in nest(10_000), '{"items":' * 10_000 + "{}" + "}" * 10_000:
        with pytest.raises(jfsm.LimitError, match="nested too deeply"):
            jfsm.json_schema(schema)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        jfsm.json_schema({"const": f"collector {enabled}"})
        assert gc.isenabled() == enabled
        with jfsm.limits(max_states=5), pytest.raises(jfsm.LimitError):
            jfsm.json_schema({"const": "longer than five states"})
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
