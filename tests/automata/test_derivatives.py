"""The construction by derivatives, against the subset construction on the same trees."""

import random

import pytest

import jfsm
from jfsm.automata import from_dfa, to_dfa
from jfsm.automata.algorithms.derivatives import TooLarge, TooSlow, determinize_by_derivatives
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.tree import NOTHING, TEXT_END, Ref
from jfsm.automata.core.tree_builder import TreeBuilder


def random_list(rng, builder, depth):
    """Lists of words and lists, from after their opening bracket. The brackets keep them free of prefixes."""
    if depth and rng.random() < 0.5:
        combine = rng.choice([builder.either, builder.both, builder.without])
        return combine(random_list(rng, builder, depth - 1), random_list(rng, builder, depth - 1))
    word = to_dfa(jfsm.regex(rng.choice(["[ab]+", "a|é", "b[^(),]?", "ab*"])))
    inner = random_list(rng, builder, depth - 1) if depth else NOTHING
    literal = rng.choice(["a", "ab", "é"])

    def entry(then):
        words = builder.either(builder.dfa(word, then), builder.text(literal, then))
        return builder.either(words, builder.text("(", builder.piece(inner, then)))

    close = builder.text(")")
    if rng.random() < 0.5:
        return entry(builder.either(close, builder.text(",", entry(close))))
    loop = Ref(NOTHING)
    loop.target = builder.either(close, builder.text(",", entry(loop)))
    return entry(loop)


def test_both_constructions_give_one_language():
    languages = set()
    for seed in range(60):
        builder = TreeBuilder(Budget())
        tree = builder.piece(random_list(random.Random(seed), builder, 3), TEXT_END)
        expected = determinize(tree, Budget()).fingerprint
        assert from_dfa(determinize_by_derivatives(tree, builder)).fingerprint == expected, seed
        languages.add(expected)
    assert len(languages) > 40


def test_a_text_may_be_a_prefix_of_another_before_the_end():
    builder = TreeBuilder(Budget())
    tree = builder.either(builder.text("1", TEXT_END), builder.text("12", TEXT_END))
    assert from_dfa(determinize_by_derivatives(tree, builder)) == jfsm.choice(["1", "12"])


def test_equal_parts_are_one_node():
    builder = TreeBuilder(Budget())
    a, b = builder.text("xa"), builder.text("b")
    assert builder.text("x", builder.text("a")) is a
    assert builder.either(a, b) is builder.either(b, builder.either(a, b))
    assert builder.without(a, a) is NOTHING


@pytest.mark.parametrize(("bound", "error"), [("max_states", TooLarge), ("max_work", TooSlow)])
def test_it_gives_up_at_the_bounds(bound, error):
    builder = TreeBuilder(Budget())
    tree = builder.dfa(to_dfa(jfsm.regex("a{1000}")), TEXT_END)
    with pytest.raises(error) as caught:
        determinize_by_derivatives(tree, builder, **{bound: 100})
    assert caught.type is error
