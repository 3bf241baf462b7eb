import pickle
import re

import pytest

import jfsm
from tests.grammars.oracle import quietly
from tests.tokens.test_specials import TOKENIZER

PAIRS = 'root ::= "(" root* ")"'


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= sum\nsum ::= sum "+" digit | digit\ndigit ::= [0-9]', r"[0-9](\+[0-9])*"),
        ('root ::= ("a" | )*', "a*"),
        ('root ::= root "+" root | "-" root | root "!" | "1"', r"-*1!*(\+-*1!*)*"),
        ('root ::= a ("+" a)*\na ::= b ("*" b)*\nb ::= "1" | "-" root', r"-*1([+*]-*1)*"),
        ('root ::= a "x" | "y"\na ::= maybe root\nmaybe ::= ""', "yx*"),
        ('root ::= a\na ::= b\nb ::= a | "x"', "x"),
        ('root ::= "[" ws "]"\nws ::= ([ \\t] ws)?', r"\[[ \t]*\]"),
        ('root ::= | " " | "\\n" [ \\t]{0,2}', r"| |\n[ \t]{0,2}"),
        ('root ::= "a" x |\nx ::= "b"', "(ab)?"),
        ('root ::=\n  "a" |\n  "b" # or\n  | ("c"\n\n "d")', "a|b|cd"),
        ('root ::= "ab"{2} "c"{2,} "d"{ 0 , 1 } "e"+?', "(ab){2}c{2,}d?e*"),
        (r'root ::= "#\x41\u00e9\U0001F600\"\\" # "x"', '#Aé😀"\\\\'),
        (r"root ::= [^\]\-a-c] [-+] [a-] [ぁ-ゟ#] .", r"[^\]\-a-c][-+][a-][ぁ-ゟ#](?s:.)"),
        ('my_Rule-2 ::= "a"\r\nroot ::= my_Rule-2\r\n', "a"),
    ],
)
def test_a_regular_grammar_is_an_automaton(grammar, pattern):
    assert quietly(jfsm.from_gbnf, grammar) == (jfsm.regex(pattern), "")


@pytest.mark.parametrize(
    ("grammar", "text", "wrong"),
    [
        ('root ::= "a" root? "b"', "a" * 40 + "b" * 40, "aab"),
        ('root ::= "«" root? "»"', "«" * 40 + "»" * 40, "«»»"),
        ('root ::= "begin " root* "end "', "begin " * 40 + "end " * 40, "begin "),
        ('root ::= "x" | root "?" root ":" root', "x?" * 40 + "x" + ":x" * 40, "x?x"),
        ('root ::= open root "))" | "x"\nopen ::= "f(g("', "f(g(" * 40 + "x" + "))" * 40, "f(g(x)"),
        ('root ::= "(" root ")" | "(" root ")!" | "(x" ', "(" * 40 + "x" + ")!" * 39, "(x)"),
        ('root ::= "(" a ")1" | "(" b ")2"\na ::= root | "x"\nb ::= root | "y"', "((y)2)1", "((y)1)1"),
    ],
)
def test_nesting_between_brackets_or_words_is_exact(grammar, text, wrong):
    grammar, warned = quietly(jfsm.from_gbnf, grammar)
    assert not warned
    assert "exact" in repr(grammar)
    assert grammar.accepts(text)
    assert not grammar.accepts(wrong)


def test_other_nesting_is_bounded_by_name():
    text = 'root ::= branch\nbranch ::= "i" branch ("e" branch)? | "x"'
    vocabulary = jfsm.Vocabulary([None, b"i", b"e", b"x"], 0)
    with pytest.warns(UserWarning, match="`branch` may nest 3 deep"):
        grammar = jfsm.from_gbnf(text, max_depth=3)
    table = jfsm.compile(grammar, vocabulary)
    for depth in 3, 4:
        state = table.init(1)
        for token in [1] * depth + [3] + [2, 3] * depth:
            state = table.advance(state, [token])
        assert table.accepting(state)[0] == (depth == 3)
        assert grammar.accepts("i" * depth + "x" + "ex" * depth)
    with pytest.warns(UserWarning, match="`branch` may nest 16 deep"):
        jfsm.from_gbnf(text)


def test_readings_that_disagree_on_the_depth_are_bounded_by_name():
    with pytest.warns(UserWarning, match="`root` may nest 4 deep while the text can also be read"):
        grammar = jfsm.from_gbnf('root ::= "a" root "a" | "b" root "b" | ""', max_depth=2)
    assert grammar.accepts("aabab" * 4 + "babaa" * 4)
    assert not grammar.accepts("abab")


def test_grammars_join():
    pairs, digit = jfsm.from_gbnf(PAIRS), jfsm.regex("[0-9]")
    lists = jfsm.from_gbnf('root ::= "[" root? "]"')
    cases = [
        (pairs | lists, ["(())", "[[]]"], ["([])", ""]),
        (digit | pairs, ["1", "()"], ["1()"]),
        (digit + pairs + lists, ["1(())[]"], ["1()", "()[]"]),
        (pairs.repeat(2, 3), ["()(())"], ["()", "()" * 4]),
        (pairs.repeat(sep=lists), ["", "()[[]]()"], ["()[]"]),
        (pairs.optional() + digit, ["1", "()1"], ["()()1"]),
        (jfsm.until("=") + pairs, ["((=()"], ["(=)"]),
    ]
    for grammar, texts, others in cases:
        assert "exact" in repr(grammar)
        assert all(map(pickle.loads(pickle.dumps(grammar)).accepts, texts))
        assert not any(map(grammar.accepts, others))
    with pytest.raises(jfsm.UnsupportedError, match="A Grammar has only"):
        digit & pairs
    with pytest.raises(jfsm.UnsupportedError, match="this is a Grammar"):
        pairs - digit
    with pytest.raises(jfsm.Error, match="not str"):
        pairs + "text"


def test_a_token_is_named_as_in_llama_cpp():
    grammar = jfsm.from_gbnf('root ::= <mark> ("a" | root) <end>')
    vocabulary = jfsm.Vocabulary.from_tokenizer(TOKENIZER, eos_ids=[256])
    table, (a, opener, closer) = (
        jfsm.compile(grammar, vocabulary),
        map(TOKENIZER.token_to_id, ["a", "<mark>", "<end>"]),
    )
    state, either = table.init(1), [a, opener]
    for token, allowed in [
        (opener, [opener]),
        (opener, either),
        (a, either),
        (closer, [closer]),
        (closer, [closer]),
        (256, [256]),
    ]:
        assert table.allowed(state)[0].nonzero()[0].tolist() == allowed
        state = table.advance(state, [token])
    assert grammar.accepts([jfsm.special("<mark>"), "a", jfsm.special("<end>")])
    assert not grammar.accepts("<mark>a<end>")


@pytest.mark.parametrize("given", ["\ufeff" + PAIRS, PAIRS.encode("utf-8-sig"), f"\r\n  {PAIRS}\r\n\t\r\n"])
def test_text_as_editors_save_it(given):
    assert jfsm.from_gbnf(given).accepts("(())")


def test_another_start():
    assert jfsm.from_gbnf('root ::= a a\na ::= "x"', start="a") == jfsm.literal("x")


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('root ::= "a" b\n\nc ::= b', "`b` is used but not defined, at line 1, column 14"),
        ('# one\r\nroot = "a"', "Expected `::=` after `root`, not '=', at line 2, column 6"),
        ('root ::= "a"\nb = "c"', "Did not expect '=', at line 2, column 3"),
        ('root ::= ("a"\nb ::= "c"', "Expected `)` for the `(` of line 1, column 10"),
        ('root ::= "a")', "Did not expect ')', at line 1, column 13"),
        ('root ::= "a', 'This `"` is never closed, at line 1, column 10'),
        ("root ::= [a", "This `[` is never closed, at line 1, column 10"),
        ("root ::= 'a'", 'Did not expect "\'", at line 1, column 10'),
        (r"root ::= [\d]", r"`\d` is no escape of GBNF"),
        (r'root ::= "\ud83d"', "A surrogate is no character"),
        (r'root ::= "\UFFFFFFFF"', "past the last character"),
        ("root ::= [z-a]", "'z-a' is backwards"),
        ("root ::= []", "The class is empty"),
        ('root ::= "a"{3,2}', "{3,2} is backwards"),
        ('root ::= "a"{x}', "Expected a count"),
        ("root ::= *", "nothing before it"),
        ("root ::= <[5-2]>", "line 1, column 10: Expected token ids"),
        ('a ::= "x"', "no rule `root` to start at. Give `start=`. Its rules: a."),
        ("", "no rule `root`"),
        ('root ::= a\na ::= "x" a', "`a` can never end"),
        ('start: "a" | "b"', "use `jfsm.from_lark`"),
        ("grammars/json.gbnf", "a file's name"),
        (PAIRS.encode("utf-16"), "not UTF-8"),
        (None, "str or bytes"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
        ('root ::= a\na ::= [ab]* "a" [ab]{30}', "too large at the rule `a`"),
        ('root ::= "a"{999999999999}', "too large at the rule `root`"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_grammars(grammar, message):
    with jfsm.limits(max_work=300_000), pytest.raises(jfsm.Error, match=re.escape(message)):
        jfsm.from_gbnf(grammar)


def test_what_was_plainly_not_meant_is_named():
    with pytest.warns(UserWarning, match="`loop` can never end"):
        assert jfsm.from_gbnf('root ::= "a" | loop\nloop ::= "x" loop') == jfsm.literal("a")
    with pytest.warns(UserWarning, match="`root` is defined again at line 2"):
        assert jfsm.from_gbnf('root ::= "a"\nroot ::= "b"') == jfsm.literal("b")
    with pytest.raises(jfsm.Error, match="max_depth"):
        jfsm.from_gbnf(PAIRS, max_depth=0)


def test_a_long_chain_of_rules():
    rules = [f'r{index} ::= "a" r{index + 1} | "(" r0 ")"' for index in range(60)]
    assert jfsm.from_gbnf("\n".join([*rules, 'r60 ::= "b"']), "r0").accepts("aa(" + "a" * 60 + "b)")
    rules = [f"r{index} ::= r{index + 1}" for index in range(1500)]
    assert jfsm.from_gbnf("\n".join([*rules, 'r1500 ::= "b"']), "r0") == jfsm.literal("b")


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "a"\n  "b"\n  x.y z.\nx.y ::= [^]\nz ::= "\\e\\0\\f"', r"ab(?s:.)\x1b\0\f(?s:.)"),
        ('root ::= a "b"\na ::= "a"{1, -1} (= "b")', "a+b"),
        ('root ::= a [a-z]\na[capture="x", lazy] ::= [a-z]* "b"', "[ac-z]*b[a-z]"),
        ('root ::= Substring("ab", "c", "d")', "|ab|abc|abcd|c|cd|d"),
        ('root ::= TagDispatch(("<", a), excludes=("!",))\na ::= "1!"', "([^<!]|<1!)*"),
        ('root ::= TagDispatch(("<", a), loop_after_dispatch=false)\na ::= "1"', "[^<]*(<1)?"),
        ('root ::= Token ("b")\nToken ::= "a"', "ab"),
    ],
)
def test_what_xgrammar_adds(grammar, pattern):
    assert jfsm.from_gbnf(grammar) == jfsm.regex(pattern)


@pytest.mark.parametrize(
    ("grammar", "construct"),
    [
        ('root ::= Regex("a+")', "line 1, column 10: The macro `Regex`"),
        ("root ::= TokenTagDispatch((1, root))", "`TokenTagDispatch`"),
        ('root ::= TagDispatch(("ab", root), ("b", root))', "tag 'ab' holds another"),
        ('root[max_tokens=3] ::= "a"*', "`max_tokens` of `root`"),
        ('root[lazy] ::= "a" root?', "lazy rule `root`"),
    ],
)
def test_what_is_refused_of_xgrammar_is_named(grammar, construct):
    with pytest.raises(jfsm.UnsupportedError, match=re.escape(construct)):
        jfsm.from_gbnf(grammar)
