"""`from_interegular` against `fsm.accepts`."""

import copy
import operator
import pickle
import random

import interegular
import pytest
from interegular.fsm import FSM, Alphabet, anything_else

import jfsm
from tests.automata import patterns

TEXTS = patterns.all_texts("abcé🦊", 3)


def parse(pattern):
    return interegular.parse_pattern(pattern).to_fsm()


def assert_converts(fsm):
    automaton = jfsm.from_interegular(fsm)
    assert list(filter(automaton.accepts, TEXTS)) == list(filter(fsm.accepts, TEXTS)), repr(fsm)
    assert jfsm.from_interegular(pickle.loads(pickle.dumps(fsm))) == automaton
    assert jfsm.from_interegular(copy.deepcopy(fsm)) == automaton


@pytest.mark.parametrize("seed", range(2))
def test_random_machines_with_odd_alphabets(seed):
    rng = random.Random(seed)
    symbols = ["a", "b", "é", "🦊", "ab", "", 7, "\ud800", anything_else]
    states = [0, "one", (2,), frozenset({3}), None]
    for _ in range(100):
        alphabet = Alphabet({symbol: rng.randrange(3) for symbol in symbols if rng.random() < 0.6})
        rows = {
            state: {key: rng.choice(states) for key in [0, 1, 2, None] if rng.random() < 0.7}
            for state in states
            if rng.random() < 0.9
        }
        assert_converts(FSM(alphabet, states, rng.choice(states), set(rng.sample(states, 2)), rows))


@pytest.mark.parametrize("seed", range(2))
def test_results_of_its_own_operations(seed):
    rng = random.Random(seed)
    sources = ["a*b", "[^a]+", ".é?", "(ab|c)*", "", "[a-c]{1,2}", "🦊|b", "[^bc]a"]
    for _ in range(8):
        a, b = map(parse, rng.sample(sources, 2))
        for combine in (operator.or_, operator.and_, operator.sub, operator.xor, operator.add):
            assert_converts(combine(a, b))
        for fsm in (a.star(), a.everythingbut(), a.reversed(), a.reduce(), a * 2):
            assert_converts(fsm)


def test_identifiers_minus_keywords():
    identifiers, keywords = parse("[a-z]+"), parse("if|else")
    expected = jfsm.regex(r"(?!(if|else)\Z)[a-z]+")
    assert jfsm.from_interegular(identifiers - keywords) == expected
    assert jfsm.regex("[a-z]+") - keywords == expected


def test_short_lived_machines_are_not_confused():
    for letter in "abcdefgh":
        assert jfsm.from_interegular(parse(letter)) == jfsm.choice([letter])
