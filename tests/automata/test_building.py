"""`literal`, `until`, `repeat` and `special`, against `re`. There a letter stands for a special token."""

import itertools
import pickle
import random
import re

import pytest

import jfsm

SPECIALS = {"X": jfsm.special("<x>"), "Y": jfsm.special("<x>y")}
TEXTS = ["".join(text) for size in range(5) for text in itertools.product("abXY", repeat=size)]


def holds(automaton):
    return {text for text in TEXTS if automaton.accepts([SPECIALS.get(letter, letter) for letter in text])}


def matching(pattern):
    return set(filter(re.compile(pattern).fullmatch, TEXTS))


def random_language(rng, depth):
    """An automaton, and which of `TEXTS` it must hold."""
    if not depth:
        word = rng.choice(["", "a", "b", "ab", "X", "Y", "."])
        if word == ".":
            return jfsm.regex("."), {"a", "b"}
        return SPECIALS.get(word) or jfsm.literal(word), {word}
    (left, lefts), (right, rights) = (
        random_language(rng, depth - 1),
        random_language(rng, rng.randrange(depth)),
    )
    one, other = (f"(?:{'|'.join(texts) if texts else '(?!)'})" for texts in (lefts, rights))
    least = rng.randrange(3)
    most = rng.choice([None, least, least + 1])
    counts = range(least, 6 if most is None else most + 1)
    return rng.choice(
        [
            lambda: (left | right, lefts | rights),
            lambda: (left & right, lefts & rights),
            lambda: (left - right, lefts - rights),
            lambda: (left + right, matching(one + other)),
            lambda: (~left, matching("[ab]*") - lefts),
            lambda: (left.optional(), lefts | {""}),
            lambda: (left.repeat(least, most), matching("|".join(one * count for count in counts))),
            lambda: (
                left.repeat(least, most, right),
                matching("|".join(other.join([one] * n) for n in counts)),
            ),
        ]
    )()


def test_the_algebra_holds_with_special_tokens():
    rng = random.Random(0)
    for _ in range(150):
        automaton, expected = random_language(rng, 2)
        assert holds(automaton) == expected


@pytest.mark.parametrize(
    "ends", [["a"], ["aa"], ["aba"], ["ab", "b"], ["X"], ["aab", "X", "Y"], ["aab", "a"]]
)
def test_until_ends_at_the_first_end(ends):
    first = re.compile(f"[ab]*?(?:{'|'.join(ends)})")
    ended = set(filter(first.fullmatch, TEXTS))
    expected = {text for text in ended if not any(text[:size] in ended for size in range(len(text)))}
    assert holds(jfsm.until(*(SPECIALS.get(end, end) for end in ends))) == expected


def test_a_string_between_repeats_is_a_literal():
    assert jfsm.literal("a").repeat(1, sep=".") == jfsm.regex(r"a(\.a)*")


def test_a_special_token_is_not_its_spelling_and_has_a_fingerprint_of_its_own():
    x, y = SPECIALS.values()
    assert not x.accepts("<x>")
    assert len({x, y, x | y, x + y, y + x, jfsm.literal("<x>"), pickle.loads(pickle.dumps(x))}) == 6
    assert x | y == y | x


def test_special_tokens_are_shown_by_name():
    tagged = jfsm.literal("a") + (jfsm.special("<b&>") | jfsm.regex("[0-9]"))
    assert repr(jfsm.special("<b>") + jfsm.literal("a")) == "Automaton(3 states, such as '‹<b>›a')"
    assert tagged.explain(["a", SPECIALS["X"]]).endswith("found '‹<x>›', expected [0-9] or ‹<b&>›.")
    assert "‹&lt;b&amp;&gt;›" in tagged._repr_svg_()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jfsm.literal(b"a"), "must be a str"),
        (lambda: jfsm.literal("\ud800"), "surrogate"),
        (lambda: jfsm.special(""), "is empty"),
        (lambda: jfsm.special(5), "must be a str"),
        (jfsm.until, "at least one end"),
        (lambda: jfsm.until("a", ""), "none may be empty"),
        (lambda: jfsm.until(["a", "b"]), "must be a str"),
        (lambda: jfsm.literal("a").repeat(2, 1), "min <= max"),
        (lambda: jfsm.literal("a").repeat(-1), "min <= max"),
        (lambda: jfsm.literal("a").repeat(1.5), "integers"),
        (lambda: jfsm.literal("a").repeat(10**9), "limit"),
        (lambda: jfsm.literal("a").accepts([jfsm.literal("a")]), "list of those and `special`s"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(jfsm.Error, match=message):
        build()
