"""Bad input gets a clear error, and the limits leave room for ordinary input."""

import enum
import random
import re
import string

import interegular
import pytest

import jfsm
from jfsm.automata import to_byte_dfa


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(a)\1", r"back reference `\1` at position 3"),
        (r"(?P<x>a)[\1](?P=x)", "back reference `(?P=x)` at position 12"),
        ("(a)?(?(1)b|c)", "conditional group `(?(1)` at position 4"),
        ("a(?>b)", "atomic group `(?>` at position 1"),
        (r"\++a*+", "possessive quantifier `*+` at position 4"),
        (b"a", "bytes pattern"),
        (re.compile(b"a"), "bytes pattern"),
    ],
)
def test_unsupported_is_refused_by_name(pattern, message):
    with pytest.raises(jfsm.UnsupportedError, match=re.escape(message)):
        jfsm.regex(pattern)


@pytest.mark.parametrize(
    "pattern", ["(", "[b-a]", "a**", r"\p{Nonsense}", r"[\p{L}-z]", "(?<=a+)b", "a{2,1}", "a{99999999999}"]
)
def test_invalid_pattern(pattern):
    with pytest.raises(jfsm.Error, match="is not valid"):
        jfsm.regex(pattern)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jfsm.regex(None), "not NoneType"),
        (lambda: jfsm.regex("a", "i"), "flags"),
        (lambda: jfsm.regex("a", re.LOCALE), "re.LOCALE"),
        (lambda: jfsm.regex("a", re.ASCII | re.UNICODE), "incompatible"),
        (lambda: jfsm.regex(re.compile("a"), re.IGNORECASE), "its own flags"),
        (lambda: jfsm.choice("yes"), "list of strings"),
        (lambda: jfsm.choice([]), "at least one"),
        (lambda: jfsm.choice(["a", 1]), "Option 1"),
        (lambda: jfsm.choice(enum.Enum("Colour", "RED")), "Colour.RED.* is not str.*names"),
        (lambda: jfsm.regex(r"\p{L}("), "position 5"),
        (lambda: jfsm.regex(r"(\p{L})\1"), "position 7"),
        (lambda: jfsm.choice(["\ud800"]), "surrogate"),
        (lambda: jfsm.from_interegular(interegular.parse_pattern("a")), "to_fsm"),
        (lambda: jfsm.regex("a") | "b", "jfsm.regex.*jfsm.choice"),
        (lambda: jfsm.regex("a").accepts(1), "str or bytes"),
        (lambda: jfsm.Automaton("a"), "jfsm.regex"),
        (lambda: jfsm.regex("(" * 5000 + ")" * 5000), "nested too deeply"),
        (lambda: jfsm.limits(max_work=0).__enter__(), "positive integer"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(jfsm.Error, match=message):
        call()


@pytest.mark.parametrize("pattern", ["(a|b)*a(a|b){40}", "a{1000000000}"])
def test_huge_automata_hit_the_default_limits(pattern):
    with pytest.raises(jfsm.LimitError, match=r"jfsm\.limits\(max_work="):
        jfsm.regex(pattern)


@pytest.mark.parametrize("name", ["max_states", "max_work"])
def test_limits_can_be_changed(name):
    assert jfsm.regex("a{200}").accepts("a" * 200)
    with jfsm.limits(**{name: 100}):
        with pytest.raises(jfsm.LimitError, match=f"{name}=100"):
            jfsm.regex("a{200}")
        with jfsm.limits(**{name: 100_000}):
            assert jfsm.regex("a{200}").accepts("a" * 200)


@pytest.mark.parametrize("pattern", [r"\w{1,300}", ".{0,5000}", r"(\w+ ?){1,200}", ".*a.{0,50}"])
def test_long_repeats_fit_the_default_limits(pattern):
    automaton = jfsm.regex(pattern)
    assert automaton.accepts("aé" * 100)
    assert to_byte_dfa(automaton).accepting.any()


def test_many_words_fit_the_default_limits():
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 12))) for _ in range(5000)]
    assert jfsm.regex("|".join(words)) == jfsm.choice(words)
