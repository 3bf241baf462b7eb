import itertools
import random
import re

import pytest

import jfsm
from jfsm.automata.core.budget import Budget
from jfsm.schema.languages.ecma import search_language

# A pattern, strings in which ECMA-262 finds it, and strings in which it does not.
CASES = [
    ("on|off", ["on", "ion", "coffee"], ["of", ""]),
    ("^a|b$", ["ax", "xb"], ["xa", "bx"]),
    ("(^a$)|(^b$)", ["a", "b"], ["ab"]),
    ("^abc$", ["abc"], ["abc\n", "\nabc"]),
    (r"^\d\w$", ["1_"], ["৪a", "1é"]),
    (r"^\D\W$", ["৪é"], ["1é"]),
    (r"^\s$", ["\ufeff", "\xa0", "\u2003", "\v"], ["\x1c", "\x85", "\u200b"]),
    ("^.$", ["🦊", "\x85"], ["\n", "\r", "\u2028", "\u2029"]),
    (r"\bé", ["aé"], ["é"]),
    (r"^\B$", [""], ["a"]),
    (r"^\p{Letter}\P{Lu}\p{Script=Greek}$", ["Éaβ"], ["1aβ", "aAβ", "aab"]),
    (r"^[\p{digit}x]$", ["৪", "x"], ["y"]),
    (r"^\u{1F98A}\uD83E\uDD8A{2}\u00e9\x41$", ["🦊🦊🦊éA"], ["🦊🦊éA"]),
    (r"^\cC\cj\0\012[\b]$", ["\x03\n\0\n\b"], []),
    (r"^(?<year>\d{2})(?P<rest>-)$", ["24-"], ["24"]),
    (r"(?<=^a+)b(?!c)", ["aab", "abd"], ["b", "abc", "xab"]),
    ("^[^]$", ["\n"], [""]),
    ("[]a]", [], ["a", "]", "a]"]),
    (r"^[\w-.]$", ["-", ".", "a"], [","]),
    (r"^[+--a-]$", ["+", ",", "-", "a"], ["."]),
    (r"^a{b}]{1, 2}\-\_\@$", ["a{b}]{1, 2}-_@"], []),
    ("(?i)^ok$", ["OK", "ok", "o\u212a"], ["no"]),
    ("^a(?i)b|c", ["aB", "C"], ["AB"]),
    ("^(a(?i)b)c(?i:d(?-i:e))$", ["aBcDe"], ["aBCde", "abcdE"]),
    (r"(?i)^[^s]\W$", ["a-"], ["S-", "ſ-", "aſ"]),
    ("(?i)^iß$", ["Iẞ"], ["İß", "iss"]),
    ("(?m)^a$", ["b\na\rc"], ["ba"]),
    ("(?s)^a.(?-s:.)$", ["a\nb"], ["ab\n"]),
    ("(?x) ^ a + [ ] \\# # note\n b $", ["aa #b"], ["a a #b"]),
]


@pytest.mark.parametrize(("pattern", "found", "not_found"), CASES)
def test_where_ecma_differs_from_python(pattern, found, not_found):
    dfa = search_language(pattern, Budget())
    assert [text for text in found + not_found if dfa.accepts(text)] == found


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "b", "-", ".", r"\w", r"\W", "[^a]", "[a-]", "^", "$", r"\b", "(?<!a)", ""])
    left, right = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    form = rng.choice(
        ["{}{}", "{}{}", "{}|{}", "({})*{}", "(?:{}){{1,2}}?{}", "(?={}){}", "(?!{}){}", "({})+{}"]
    )
    return form.format(left, right)


def test_random_patterns_agree_with_python_where_the_dialects_do():
    rng = random.Random(0)
    texts = ["".join(text) for length in range(4) for text in itertools.product("ab-\n", repeat=length)]
    for _ in range(300):
        pattern = random_pattern(rng, 3)
        dfa, oracle = search_language(pattern, Budget()), re.compile(pattern.replace("$", r"\Z"))
        for text in texts:
            assert dfa.accepts(text) == bool(oracle.search(text)), (pattern, text)


def test_random_patterns_with_flags_agree_with_python():
    rng = random.Random(1)
    texts = ["".join(text) for length in range(4) for text in itertools.product("aAB\n", repeat=length)]
    for _ in range(150):
        flags = rng.choice(["i", "s", "m", "x", "ism"])
        pattern = rng.choice(["(?{}){}", "(?{}:{})"]).format(flags, random_pattern(rng, 3))
        dfa = search_language(pattern, Budget())
        oracle = re.compile(pattern if "m" in flags else pattern.replace("$", r"\Z"))
        for text in texts:
            assert dfa.accepts(text) == bool(oracle.search(text)), (pattern, text)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        (r"(a)\1", r"back reference `\1` at position 3"),
        (r"(?<n>a)\k<n>", "back reference"),
        ("(?U)a", "inline flag `U`"),
        ("(?>a)", "unknown group"),
        (r"\Aa", r"escape `\A`"),
        (r"\u{110000}", r"escape `\u`"),
        ("a{,3}", "`{,3}`"),
        ("a++", "nothing to repeat"),
        ("a{3,1}", "counts out of order"),
        ("[z-a]", "range out of order"),
        (r"\p{Nonsense}", "unknown property"),
        ("(a", "unclosed `(`"),
        ("a)", "unmatched `)`"),
        ("[a-", "unclosed `[`"),
        ("a\\", "backslash"),
        pytest.param("(" * 10_000, "nested", id="deep"),
    ],
)
def test_what_is_refused_is_named(pattern, named):
    with pytest.raises(jfsm.UnsupportedError, match=re.escape(named)):
        search_language(pattern, Budget())


def test_a_cached_pattern_still_counts_against_the_limit():
    with jfsm.limits(max_work=5000):
        search_language("^a{20}$", Budget())
        nearly_spent = Budget()
        nearly_spent.spend(4900)
        with pytest.raises(jfsm.LimitError):
            search_language("^a{20}$", nearly_spent)
