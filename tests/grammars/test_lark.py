import itertools
import os
import random
import re

import lark
import pytest

import jfsm
from jfsm.automata.display.explaining import is_match
from jfsm.grammars.machine.running import Runner
from tests.grammars.oracle import quietly

PATTERNS = int(os.environ.get("JFSM_RANDOM_GRAMMARS", 60)) * 2


def texts_of(characters, longest):
    return [
        "".join(each) for size in range(longest + 1) for each in itertools.product(characters, repeat=size)
    ]


def parses(parser, text):
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


def random_pattern(rng, depth):
    kind = rng.choice(["plain", *["pair", "pair", "either", "repeat", "repeat", "look"] * bool(depth)])
    if kind == "plain":
        return rng.choice(["a", "b", "a", "b", "[ab]", ".", "-", ""])
    first, second = (random_pattern(rng, depth - 1) for _ in range(2))
    if kind == "repeat":
        return (
            f"(?:{first}){rng.choice(['*', '+', '?', '{0,2}', '{1,3}', '{2,}'])}{rng.choice(['', '', '?'])}"
        )
    if kind == "look":
        return rng.choice([f"(?={first})", f"(?!{first})", "(?<!a)", "(?<=b)", r"\b", "^", "$"]) + second
    return first + second if kind == "pair" else f"(?:{first}|{second})"


def test_a_terminal_takes_just_what_re_would():
    texts, matches = texts_of("ab-", 5), 0
    for seed in range(PATTERNS):
        rng = random.Random(seed)
        first, second = ([random_pattern(rng, 3), rng.choice(["a", ".", "[b-]"])] for _ in range(2))
        first, second = (re.compile("".join(rng.sample(parts, 2))) for parts in (first, second))
        automaton = jfsm.from_lark(f"start: /{first.pattern}/ /{second.pattern}/?", dialect="lark")
        for text in texts:
            one = first.match(text)
            two = one and second.match(text, one.end())
            wanted = any(found and found.end() == len(text) for found in (one, two))
            assert automaton.accepts(text) == wanted, (first, second, text)
            matches += wanted
    assert matches > 5 * PATTERNS


GRAMMARS = {
    "names are greedy": ('start: NAME NAME | "1" NAME\nNAME: /[a-z]+/\n%ignore " "', "a1 "),
    "left recursion and ambiguity": (
        '?start: start "+" start -> add | "(" start ")" | INT\n%import common.INT',
        "1+()",
    ),
    "ignored comments": ('start: "(" start* ")"\n%ignore /#[^;]*;?/', "()#;"),
    "strings": ('start: "[" (ESCAPED_STRING | start) "]"\n%import common.ESCAPED_STRING', '[]"\\'),
    "any case and ranges": ('start: "ab"i | ("a".."c")~2..3 ["B"]', "aABc"),
    "templates": ('start: list{item, ","}\nlist{x, by}: "[" [x (by x)*] "]"\nitem: "1" | start', "[],1"),
    "a template as an argument": ('start: use{twice}\nuse{t}: t{"a"} "b"?\ntwice{x}: x x', "ab"),
    "terminals of terminals": ('start: A+ "c"\nA.2: B | B "c"\nB: "a"~2 | "b"', "abc"),
    "extend and override": ('start: a b\na: "1"\nb: "2"\n%extend a: "3"\n%override b: "1" |', "123"),
    "lines": ("start: WORD (_NL WORD)*\n%import common.WORD\n%import common.NEWLINE -> _NL", "a\r\n"),
    "words as brackets": ('start: "b" start* "e" | NAME\nNAME: /[xy][a-z]*/\n%ignore " "', "bex "),
    "a dangling else": ('start: "i" start ["e" start] | /x+/', "iex"),
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_it_accepts_what_lark_does(name):
    text, characters = GRAMMARS[name]
    grammar, parser = quietly(jfsm.from_lark, text, max_depth=1)[0], lark.Lark(text)
    verdicts = {text: parses(parser, text) for text in texts_of(characters, 5)}
    assert {text: grammar.accepts(text) for text in verdicts} == verdicts
    assert any(verdicts.values())


def test_a_terminal_does_not_look_past_its_grammar():
    grammar = jfsm.from_lark(r'start: "(" start ")" | /\b[a-z]+/')
    joined = jfsm.literal("x") + grammar + grammar + jfsm.special("<end>")
    assert joined.accepts(["xab", jfsm.special("<end>")])
    assert joined.accepts(["x(a)b", jfsm.special("<end>")])
    assert not joined.accepts(["xa", jfsm.special("<end>")])


QUERIES = """
start: "select" value ("," value)* "from" NAME NAME? ("where" value "like" value)? ("order" "by" value)?
value: NAME NAME? | "rank" "(" ")" | "(" start ")" | "case" ("when" value "then" value)+ "end"
NAME: /[a-z]+/
%ignore " "
"""


def test_too_many_readings_leave_only_the_plain_ones():
    with jfsm.limits(max_work=600_000), pytest.warns(UserWarning, match="a word is never split"):
        grammar = jfsm.from_lark(QUERIES)
    parser = lark.Lark(QUERIES)
    kept = [
        "select rank, rank() from t order by fromage",
        "select case when a then(select b from c)end from t",
    ]
    lost = ["selecta from t", "select a from t orderby b", "select case from t"]
    for text in kept + lost:
        assert parses(parser, text)
        assert grammar.accepts(text)
        assert is_match(Runner(grammar._pushdown), list(map(ord, text))) == (text in kept), text


def test_many_optional_items_are_quick():
    items = " ".join(f'"{letter}"?' for letter in "abcdefghijklmnopqrstuvwxyz")
    assert jfsm.from_lark(f"start: {items}").accepts("adz")


def test_imports_come_only_from_named_folders(tmp_path, monkeypatch):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "pairs.lark").write_text('pair: "(" X ")"\r\n%import .x.X', encoding="utf-8-sig")
    (tmp_path / "parts" / "x.lark").write_text('X: "é"', encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    for line in "%import parts.pairs.pair", "%import .parts.pairs.pair":
        assert jfsm.from_lark(f"start: pair\n{line}", import_paths=[tmp_path]) == jfsm.literal("(é)")
        with pytest.raises(jfsm.Error, match=r"finds no parts.pairs\.lark"):
            jfsm.from_lark(f"start: pair\n{line}")
    (tmp_path / "loop.lark").write_text("a: b\n%import loop.a -> b")
    with pytest.raises(jfsm.LimitError, match="import each other"):
        jfsm.from_lark("start: a\n%import loop.a", import_paths=tmp_path)
    with pytest.raises(jfsm.Error, match="not a folder"):
        jfsm.from_lark('start: "a"', import_paths=["missing"])


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('start: "a"\nb: ("c"', "line 2, column 8"),
        ('start: "a" $', "line 1 column 12"),
        ('start: "a"~', "line 1, column 12"),
        ("start: b", "'b' used but not defined"),
        ("start: B\n%import common.B", "'B' used but not defined"),
        ('a: "x"', "no rule `start`"),
        ('start: "x" start', "`start` can never end"),
        ('root ::= "a" | "b"', "use `jfsm.from_gbnf`"),
        ("start: A\n%declare A", "`A` is only declared"),
        ("start: A\nA: /a*/", "`A` can match the empty text"),
        (r"start: /(a)\1/", "back reference"),
        ('start: "a"\n%ignore /\\s*/', r"`%ignore /\s*/` can match the empty text"),
        ('start: "a".."zz"', "line 1, column 8: Lark does not allow this. A range joins two characters"),
        (r'start: "\x"', "line 1, column 8: The text `\\x` has an escape that is not valid"),
        ("start: a\n%declare a", "`a` is only declared"),
        ("start: /(/", "is not valid"),
        ('start: A\nA: /(/ | "a"', "`A`: missing )"),
        (r"start: /a(?<=\ba)/", "inside a lookbehind"),
        ('start: "a"~3..2', "~3..2"),
        ("start: t\nt{x}: x", "`t` is used with 0 arguments"),
        ('start: t{"a"}\nt{x}: x | t{u{x}}\nu{x}: x x', "never ends"),
        (
            'start: A0\nA40: "a"\n' + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(40)),
            "`: The work",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_bad_grammars(grammar, message):
    with pytest.raises(jfsm.Error, match=re.escape(message)):
        jfsm.from_lark(grammar, dialect="lark")
