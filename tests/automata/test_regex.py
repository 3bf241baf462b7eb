"""`regex` against `re.fullmatch`."""

import itertools
import random
import re

import pytest
import regex

import jfsm
from tests.automata import patterns


def assert_as_re(pattern, flags, texts):
    automaton, oracle = jfsm.regex(pattern, flags), re.compile(pattern, flags)
    wrong = [text for text in texts if automaton.accepts(text) != bool(oracle.fullmatch(text))]
    assert not wrong, (pattern, flags, wrong[:5])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("looks", [False, True])
def test_random_structure(looks, seed):
    rng = random.Random(seed)
    texts = patterns.all_texts("ab \n", 3) + patterns.random_texts(rng, "aaabbcA \n", 80, 7)
    for _ in range(100):
        pattern = patterns.random_pattern(rng, patterns.PLAIN, rng.randint(2, 4), looks=looks)
        assert_as_re(pattern, patterns.random_flags(rng), texts)


@pytest.mark.parametrize("seed", range(2))
def test_random_unicode(seed):
    rng = random.Random(seed)
    letters = patterns.UNICODE_LETTERS
    texts = [*letters, *patterns.random_texts(rng, letters, 200, 3)]
    for _ in range(50):
        pattern = patterns.random_pattern(rng, patterns.UNICODE, rng.randint(0, 3), looks=True)
        assert_as_re(pattern, patterns.random_flags(rng), texts)


@pytest.mark.parametrize(
    "pattern",
    [
        *["(?!ab)[a-c]{2}", "a{1,3}", "a(bc)?", "ab|ca", "a(?!b)", "[]a]", r"[\D\S]", "((?!ab).)*", ""],
        *["(?=.*a)(?=.*b).{3,}", r"a$\n", r"a$\n?", r"(?m)a$\n^b", r"^a|b$", r"\B", r"(?!)", r"a\b.\bb"],
        *[r"(?x) a \  b  # comment", "(?P<name>a)(?#comment)b", "(a{0,2}b?){2,3}", ".*a.{0,2}", "(a|){3}"],
        *["(?:(?=a)|b){2}a", ".*(?<!ab)", ".*(?<=a(?=b)).*", ".*(?<=(?<!a)b)", "a{,}", "a{", "(?:){9}"],
    ],
)
def test_corner_cases(pattern):
    assert_as_re(pattern, 0, patterns.all_texts("abc] \n", 4))


def test_negated_greek_range():
    automaton = jfsm.regex("[^α-ω]+")
    assert automaton.accepts("aΩ🦊")
    assert not automaton.accepts("aβ")


def test_compiled_pattern_keeps_its_flags():
    assert jfsm.regex(re.compile("k", re.IGNORECASE)) == jfsm.choice(["k", "K", "\N{KELVIN SIGN}"])


def test_only_utf8_matches():
    anything = jfsm.regex(".*", re.DOTALL)
    assert anything.accepts("🦊".encode())
    assert not anything.accepts("🦊".encode()[:3])
    assert not anything.accepts("\ud800")
    assert jfsm.regex(r"\ud800") == ~anything


@pytest.mark.parametrize(
    "pattern",
    [
        r"\p{Lu}+",
        r"\P{L}\p{Script=Greek}?",
        r"[^\p{Ll}\d][\p{Nd}-]",
        r"[]\p{Lu}]{2}",
        r"(?<!\p{Lu})\\p{2}|.(?<=\p{Lu})",
        "(?x) # [ \n \\p{Lu} a",
        r"(?i)\p{Greek}a",
    ],
)
def test_unicode_properties_agree_with_the_regex_package(pattern):
    automaton = jfsm.regex(pattern)
    for text in ("".join(each) for size in range(4) for each in itertools.product("aÉβΩ٣-]\\p", repeat=size)):
        assert automaton.accepts(text) == bool(regex.fullmatch(pattern, text)), text
