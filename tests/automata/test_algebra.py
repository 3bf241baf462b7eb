"""The operators, `choice`, and equality by language."""

import copy
import operator
import os
import pickle
import random
import re
import subprocess
import sys

import interegular
import pytest

import jfsm
from tests.automata import patterns

TEXTS = patterns.all_texts("ab\né", 4)


@pytest.mark.parametrize("seed", range(2))
def test_operators_act_as_on_sets(seed):
    rng = random.Random(seed)
    for _ in range(30):
        sources = [patterns.random_pattern(rng, patterns.PLAIN, 3, looks=rng.random() < 0.3) for _ in "ab"]
        a, b = map(jfsm.regex, sources)
        in_a, in_b = (set(filter(re.compile(source).fullmatch, TEXTS)) for source in sources)
        for combine in (operator.or_, operator.and_, operator.sub, operator.xor):
            assert set(filter(combine(a, b).accepts, TEXTS)) == combine(in_a, in_b), (sources, combine)
        assert set(filter((~a).accepts, TEXTS)) == set(TEXTS) - in_a, sources
        joined = {left + right for left in in_a for right in in_b if len(left + right) <= 4}
        assert set(filter((a + b).accepts, TEXTS)) == joined, sources


@pytest.mark.parametrize("seed", range(2))
def test_one_language_by_two_routes_is_equal(seed):
    rng = random.Random(seed)
    for _ in range(30):
        p, q = (patterns.random_pattern(rng, [*patterns.PLAIN, "[é-🦊]"], 3) for _ in "pq")
        a, b = jfsm.regex(p), jfsm.regex(q)
        assert a | b == jfsm.regex(f"{q}|{p}") == ~(~a & ~b), (p, q)
        assert a + b == jfsm.regex(p + q), (p, q)
        assert a & b == jfsm.regex(rf"(?={p}\Z){q}"), (p, q)
        assert b - a == jfsm.regex(rf"(?!{p}\Z){q}"), (p, q)
        assert a ^ b ^ b == a, (p, q)
        assert (a == b) == (a ^ b == a - a), (p, q)


@pytest.mark.parametrize("seed", range(2))
def test_choice_is_its_options(seed):
    rng = random.Random(seed)
    texts = patterns.all_texts("ab.🦊", 4)
    for _ in range(30):
        options = rng.choices(texts[: rng.choice([5, 21, len(texts)])], k=rng.randint(1, 40))
        automaton = jfsm.choice(options)
        assert set(filter(automaton.accepts, texts)) == set(options)
        assert automaton == jfsm.choice(reversed(options)) == jfsm.regex("|".join(map(re.escape, options)))


def test_different_languages_differ():
    sources = ["", "(?!)", "a", "b", "a?", "a*", "a+", "[ab]", "ab", "ba", ".", "(?s).", r"\d", "[0-9]"]
    assert len({jfsm.regex(source) for source in sources}) == len(sources)
    assert jfsm.regex("a") != "a"


def test_copies_are_equal():
    automaton = jfsm.regex(r"\w+@é")
    assert pickle.loads(pickle.dumps(automaton)) == copy.deepcopy(automaton) == automaton


def test_fingerprint_is_the_same_in_another_process():
    expression = (
        "(jfsm.regex(r'(?i)\\bé\\w{1,3}') | jfsm.choice({'xy', 'yz', 'zx'})"
        " | interegular.parse_pattern('[^k-p]+q|rs').to_fsm()).fingerprint"
    )
    other = subprocess.run(
        [sys.executable, "-c", f"import interegular, jfsm; print({expression})"],
        env={**os.environ, "PYTHONHASHSEED": "7"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.strip() == eval(expression, {"jfsm": jfsm, "interegular": interegular})
