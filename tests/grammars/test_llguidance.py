"""llguidance's dialect of Lark, with llguidance itself as the oracle."""

import itertools
import json
import os
import pickle
import random
import re

import numpy as np
import pytest

import jfsm
from jfsm import cli
from scripts.llguidance_agreement import Peer, changed, compare
from tests.grammars.oracle import quietly

SEEDS = int(os.environ.get("JFSM_RANDOM_GRAMMARS", 60))

PATCH = """
start: "*** Begin Patch" LF change+ "*** End Patch" LF?
change: "*** Add File: " name LF added+ | "*** Delete File: " name LF
name: /(.+)/
added: "+" /(.*)/ LF -> line

%import common.LF
"""


def read(grammar, **options):
    return jfsm.from_lark(grammar, dialect="llguidance", **options)


def all_texts(characters, longest):
    sizes = range(longest + 1)
    return ["".join(each) for size in sizes for each in itertools.product(characters, repeat=size)]


def agreeing(constraint, grammar, texts):
    """How many of the texts both accept."""
    peer = Peer(grammar)
    verdicts = {text: peer.accepts(text.encode()) for text in texts}
    assert [text for text in verdicts if constraint.accepts(text) != verdicts[text]] == [], grammar
    return sum(verdicts.values())


def around_samples(grammar, count):
    """Texts that llguidance writes, and changed copies."""
    peer, rng, choices = Peer(grammar), np.random.default_rng(0), random.Random(0)
    found = [ids for _ in range(count) if (ids := peer.sample(rng)) is not None]
    found += [changed(ids, choices) for ids in found for _ in range(3)]
    return [bytes(ids).decode(errors="ignore") for ids in found]


@pytest.mark.parametrize(
    ("grammar", "characters"),
    [
        ('start: (/a+/ "b" | "ab" "c" | "abca" "b")+', "abc"),
        ('start: N ("," N)*\nN: /[1-9]|1[0-2]/', "013,"),
        ('start: "a"{2,3} "b"{,1} ("c"{2,})? | "b"~2 # a comment', "abc"),
        ('start: my-rule+ // a comment\nmy-rule: "a".."b" | "\\x63"i "\\u00e9"', "aCcé"),
        ('start: (head "=" | "a" "=")* TEXT\nhead[lazy]: TEXT "<f"\nTEXT: /(.|\\n)*/', "a<f="),
        ('start: text "a"\ntext[capture="x", suffix=END, stop_capture="y"]: /.*/\nEND: "b" | "cc"', "abc"),
        ('start: A "c"\nA: /[ab]*/ & ~/.*aa.*/ | "aaa"', "abc"),
        ('start: %regex {"substring_words": "ab b.. a"}', "ab. "),
        (
            'start: %regex {"substring_chunks": ["ab", "c", "a"]} | "." %regex {"substring_chars": "abc"}',
            "abc.",
        ),
        ('start: "a"+ "b"\n%ignore " "\n%ignore /#[^b]*b/', "ab #"),
        ('start: "(" start* ")"\n%ignore /\\(\\*+\\)/', "()*"),
        (
            '%llguidance {"ignore_once": true, "allow_initial_skip": true}\nstart: "a"+\n%ignore / {1,2}/',
            "a ",
        ),
        ('start: "a" %lark {\n  start: "b" "b"+\n  %ignore "-"\n} "a"\n%ignore " "', "ab -"),
        ('start: %json {"type": "array"} "1"+\n%ignore "_"', "[]1_ "),
        (
            'start: set::0\nset::_: "" %if and(bit_count_ge(_, 2), not(is_zeros([2:3])))\n'
            + "".join(f' | "{c}" set::set_bit({n}) %if bit_clear({n})\n' for n, c in enumerate("abc")),
            "abc",
        ),
        (
            'start: n::0x0\nn::_: "a" n::incr([1:3]) | "b" n::decr([1:3]) %if gt([1:3], 0)\n'
            ' | "c" n::bit_and(4) | "" %if or(is_ones([1:3]), eq(_, 0))',
            "abc",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_short_texts(grammar, characters):
    assert agreeing(read(grammar), grammar, all_texts(characters, 5)) > 1


def random_rule(rng, depth):
    kind = rng.choice(["lexeme", *["pair", "pair", "either", "repeat", "brackets"] * bool(depth)])
    if kind == "lexeme":
        return rng.choice(
            ['"a"', '"b"', '"ab"', "/a+/", "/[ab]+/", "/a|abb/", '"("', '")"', '"(a"', "lazy", "n"]
        )
    first, second = (random_rule(rng, depth - 1) for _ in range(2))
    return {
        "pair": f"{first} {second}",
        "either": f"({first} | {second})",
        "repeat": f"({first}){rng.choice('*+?')}",
        "brackets": f'"(" {rng.choice(["n", "start?", first])} ' + rng.choice(['")"', "/[)]+/", "lazy"]),
    }[kind]


def test_random_grammars_split_texts_as_llguidance_does():
    texts, matches = all_texts("ab()_", 4), 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        grammar = (
            f'start: "b" | {random_rule(rng, 3)}\nn: "a" | {random_rule(rng, 2)}\nlazy[lazy]: /[ab]+b/\n'
        )
        grammar += rng.choice(["", '%ignore "_"', "%ignore /_+|ab/", '%ignore "(_"'])
        matches += agreeing(quietly(read, grammar, max_depth=3)[0], grammar, texts)
    assert matches > 5 * SEEDS


@pytest.mark.parametrize(
    "pattern",
    [
        r"/^\p{Lu}\pL\P{Greek}?$/",
        r"/\d|\w\s|\p{sc=Greek}\W/",
        r"/[[:alpha:]][[:^digit:]&&[^A]]/",
        r"/[\w--[a-z]][a-c~~b-k]/",
        r"/[]a-][^-\d]/",
        r"/\x61\x{e9}|\u03b1{1, 2}?\-/",
        r"/[^a]k/i",
        r"/(?<x>a(?i)k|a)(?-u:\w)/",
        r"/(?s:.)|..a*?/",
        "/a [k 1] # a comment\n | \\  /x",
    ],
)
def test_patterns_are_those_of_rust(pattern):
    grammar = f"start: {pattern}"
    assert agreeing(read(grammar), grammar, [*all_texts("aAkK\u212aéα1٣-] \n", 2), "Aaa", "Aaα", "αα-"])


def test_common_terminals():
    for names, characters in [
        ("INT SIGNED_INT DECIMAL FLOAT SIGNED_FLOAT NUMBER SIGNED_NUMBER _EXP", "1.e-"),
        ("ESCAPED_STRING", '"\\a\n'),
        ("C_COMMENT CPP_COMMENT", "/*\n"),
        ("SH_COMMENT SQL_COMMENT", "#-\n"),
        ("DIGIT HEXDIGIT LCASE_LETTER UCASE_LETTER LETTER WORD CNAME", "aG1_"),
        ("WS WS_INLINE CR LF NEWLINE", " \r\n\v"),
    ]:
        for name in names.split():
            grammar = f"start: {name}\n%import common ({name})"
            assert agreeing(read(grammar), grammar, all_texts(characters, 4 + ("C_" in name)))


NAMED = {"a": {"type": "integer"}, "b": {"enum": ["x\n", None]}, "c": {"type": "string", "maxLength": 2}}


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "object", "properties": NAMED, "required": ["b"]},
        {"type": "object", "properties": NAMED, "additionalProperties": False},
        {"type": "object", "additionalProperties": {"const": 1}, "maxProperties": 2},
        {
            "type": "array",
            "prefixItems": [{"const": 1}],
            "items": {"type": "boolean"},
            "minItems": 2,
            "maxItems": 3,
        },
        {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}]},
        {"type": "array", "items": {"type": "number"}, "x-guidance": {"whitespace_pattern": "_{1,2}"}},
        {
            "type": "object",
            "additionalProperties": {"type": "string"},
            "x-guidance": {
                "whitespace_flexible": False,
                "item_separator": ", ?",
                "key_separator": ": ",
                "json_allowed_escapes": 'n"',
            },
        },
    ],
    ids=lambda schema: str(schema)[:50],
)
def test_json(schema):
    grammar = f'start: "<" %json {json.dumps(schema, indent=1)} ">"'
    assert agreeing(read(grammar), grammar, around_samples(grammar, 25)) >= 5


def test_tables_with_text_tokens_and_json():
    grammar = """
    start: (TEXT? <call> %json {"type": "array", "maxItems": 1} </call>)* /[a-z{]*/ <[260-262]>?
    TEXT: /[a-z]+/
    """
    outcome, tried, details = compare(grammar, 12)
    assert (outcome, details) == ("agreed", [])
    assert tried > 20


def test_a_patch():
    patch = "*** Begin Patch\n*** Add File: a.py\n+x = 1\n+\n*** End Patch"
    for grammar in PATCH, PATCH.replace("\n", "\r\n").encode("utf-8-sig"):
        assert jfsm.from_lark(grammar) == read(PATCH)
    assert read(PATCH).accepts(patch)
    assert agreeing(read(PATCH), PATCH, around_samples(PATCH, 10)) >= 5


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('start: %json {"type": "array"}', "[ 1 ]"),
        ("%llguidance {}\nstart: /[1-9]|1[0-2]/", "12"),
        ("start: <call>", [jfsm.special("<call>")]),
        ('start: "a"{2,3}', "aaa"),
        ('start: a "b"\na[lazy]: /.+b/', "abb"),
        ('start: a-b\na-b: "c"', "c"),
        ("start: /[[:alpha:]]+/", "xyz"),
        (r"start: /\x{41}\z/", "A"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_its_own_syntax_needs_no_dialect(grammar, text):
    assert jfsm.from_lark(grammar).accepts(text)


def test_its_syntax_inside_strings_patterns_and_comments_does_not_count():
    grammar = 'start: /a+/ | "a" "ab" | "%json <x>" /b{2}&/ -> x // <y> a-b'
    assert jfsm.from_lark(grammar) == jfsm.from_lark(grammar, dialect="lark") != read(grammar)


@pytest.mark.parametrize(
    ("pattern", "lost"),
    [("[1-9]|1[0-2]", "10"), ("<|<=", "<="), (r"x(?:\d|\d+)", "x00"), ("(?:a|b|ac)+", "ac")],
)
def test_an_alternative_that_lark_never_reaches_asks_for_a_dialect(pattern, lost):
    grammar = f"start: /{pattern}/"
    with pytest.raises(jfsm.Error, match=f'{lost!r}.*dialect="lark" or dialect="llguidance"'):
        jfsm.from_lark(grammar)
    assert read(grammar).accepts(lost)
    assert not jfsm.from_lark(grammar, dialect="lark").accepts(lost)


@pytest.mark.parametrize(
    "grammar",
    [
        "start: /1[0-2]|[1-9]/ | /(?:a|ab)c/ | /[a-z]+|if/",
        'start: A\nA: "<" | "<="',
        "start: /'.*?'|#.*?#/",
        'start: "a"\n%ignore / | +/',
        *(
            f"start: {name}\n%import common.{name}"
            for name in ("SIGNED_NUMBER", "ESCAPED_STRING", "C_COMMENT")
        ),
    ],
)
def test_other_grammars_stay_with_lark(grammar):
    assert jfsm.from_lark(grammar) == jfsm.from_lark(grammar, dialect="lark")


def test_a_join_keeps_each_lexer_to_its_own_text():
    nested = pickle.loads(pickle.dumps(read('start: "(" start ")" | /a+/')))
    joined = nested + jfsm.literal("a") | jfsm.literal("(ab") | jfsm.json_schema(list[int])
    assert all(map(joined.accepts, ["aa", "((a))a", "(ab", "[1]"]))
    assert not any(map(joined.accepts, ["a", "((a)a"]))
    assert "found ']'" in nested.explain("(a]")


def test_the_command_line_takes_a_dialect(tmp_path, capsys):
    (file := tmp_path / "month").write_text("start: /[1-9]|1[0-2]/")
    for dialect, message in [
        ([], "never reaches"),
        (["--dialect", "openapi"], "--dialect openapi needs --schema"),
        (["--dialect", "llguidance"], "config.json"),
    ]:
        assert cli.main(["", "--model", str(tmp_path), "--grammar", str(file), *dialect]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("grammar", "construct"),
    [
        ('start[stop="a"]: /.*/', "`stop=` of `start` at line 1, column 1"),
        ("start[max_tokens=3]: /.*/", "`max_tokens=`"),
        ("start[temperature=0.5]: /.*/", "`temperature=`"),
        ("start: @other", "`@other`"),
        ('start: t{"a"}', "template `t`"),
        ('start.2: "a"', "priority of `start`"),
        ("start: A\n%declare A", "`%declare`"),
        ("start: NAME\n%import python.NAME", "`%import python.NAME`"),
        ('%llguidance {"allow_invalid_utf8": true}', "`allow_invalid_utf8`"),
        ("start: /a(?=b)/", "line 1, column 8: The lookaround `(?=`"),
        (r"start: /\ba/", r"word boundary `\b`"),
        ("start: /a^b/", "anchor `^`"),
        ("start: /(?-u:.)/", "`(?-u)`"),
        (r"start: /\p{Nothing}/", "property `Nothing`"),
        ('start: %json {"uniqueItems": true, "items": {"type": "integer"}}', "`uniqueItems`"),
        ('start: %json {"contains": {"type": "integer"}}', "`contains`"),
        ('start: %json {"properties": {"a": {}}, "maxProperties": 1}', "`maxProperties`"),
        ('start: %json {"x-guidance": {"lenient": true}}', "`lenient`"),
        ('start: "(" start? ")"\n%ignore ")-"', "`%ignore`"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_refused_is_named(grammar, construct):
    with pytest.raises(jfsm.UnsupportedError, match=re.escape(construct)):
        read(grammar)


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('start: "a"\nb: ("c"', "Expected `)`, not the end, at line 2, column 8"),
        ("start: b", "`b` is used but not defined, at line 1, column 8"),
        ('start: "a"\nstart: "b"', "`start` is defined again"),
        ('a: "b"', "no rule `start`"),
        ('start: A\nA: "a" A', "`A` uses itself"),
        ("start: A\nA: <call>", "`<call>` cannot stand in a terminal"),
        ('start: "a" & "b"', "`&` joins only terminals"),
        ('start: /[a-z]+/ "s"', "matches no text at all"),
        ('start: %json {\n"type": }', "JSON is not valid: Expecting value, at line 2, column 9"),
        ('start: %regex {"type": "number"}', "`%regex` takes just one of"),
        ('start: %regex {"substring_chars": "\\ud800"}', "surrogate"),
        (r'start: "\q"', "is not a valid string"),
        ("start: /[a/", "`[` is never closed"),
        ("start: /a\\q/", "`\\q` is no escape"),
        ("start: <[9-1]>", "Expected token ids"),
        ('start: a\na::_: "b"', "`a` needs an argument"),
        ('start: a::0\na::_: "b" a::incr(_) | "c"', "too large at the rule `a`"),
        ("start: " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_grammars(grammar, message):
    with jfsm.limits(max_work=300_000), pytest.raises(jfsm.Error, match=re.escape(message)):
        read(grammar)


def test_an_unknown_dialect():
    with pytest.raises(jfsm.Error, match="not 'guidance'"):
        jfsm.from_lark('start: "a"', dialect="guidance")
