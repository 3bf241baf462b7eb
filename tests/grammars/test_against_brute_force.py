import collections
import os
import random
import re

import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm._trees import where_rows
from jfsm.automata.display.explaining import is_match
from jfsm.grammars.machine.earley import Earley
from tests.conftest import packed
from tests.grammars.oracle import CHARACTERS, RandomGrammar

PIECES = [
    *CHARACTERS,
    "ab",
    "a,",
    "((",
    "))",
    ")))",
    ")]",
    "])",
    "),(",
    "()",
    "(a",
    "a)",
    "b),",
    "[(",
    ")(a",
    "]((",
]
VOCABULARY = jfsm.Vocabulary([None, *(piece.encode() for piece in PIECES)], eos_ids=0)
ROWS, STEPS = 6, 7
GRAMMARS = int(os.environ.get("JFSM_RANDOM_GRAMMARS", 60))


def walk(table, grammars, are_exact, rng, budget=None):
    """Rows take random allowed tokens, and each mask is held against the oracle's. Returns the charts."""
    state, charts = table.init(ROWS), [grammar.start() for grammar in grammars]
    for step in range(budget or STEPS):
        masks, tokens = np.asarray(table.allowed(state, tokens_left=budget and budget - step)), []
        for row, (grammar, chart, mask) in enumerate(zip(grammars, charts, masks, strict=True)):
            following = [chart, *(grammar.after(chart, piece) for piece in PIECES)]
            wanted = np.array([grammar.is_match(chart), *(bool(each[-1]) for each in following[1:])])
            assert mask.any(), grammar.gbnf
            assert (mask <= wanted).all(), grammar.gbnf
            assert budget or not are_exact[row] or (mask == wanted).all(), grammar.gbnf
            tokens.append(rng.choice(np.flatnonzero(mask[1:]) + 1) if mask[1:].any() else 0)
            charts[row] = following[tokens[-1]]
        state = where_rows(jnp.array(tokens) > 0, table.advance(state, tokens), state)
    return charts


def random_grammars():
    """Those that can be built, each with its constraint, its warnings and its source of randomness."""
    for seed in range(GRAMMARS):
        grammar = RandomGrammar(rng := random.Random(seed))
        constraint, warned = grammar.built()
        if constraint is not None:
            yield grammar, constraint, warned, rng


def test_masks_are_the_oracles_unless_there_was_a_warning():
    kinds = collections.Counter()
    for grammar, constraint, warned, rng in random_grammars():
        is_exact = "allow less" not in warned
        kinds[type(constraint).__name__, is_exact] += 1
        table = jfsm.compile(constraint, VOCABULARY)
        walk(table, [grammar] * ROWS, [is_exact] * ROWS, rng)
        budget = int(table.distance(table.init(1))[0]) + 5
        assert all(map(grammar.is_match, walk(table, [grammar] * ROWS, [False] * ROWS, rng, budget)))
    assert kinds.keys() == {("Automaton", True), ("Grammar", True), ("Grammar", False)}
    assert min(kinds.values()) >= 5


def test_accepts_is_exact_even_where_tables_are_not():
    verdicts = collections.Counter()
    for grammar, constraint, _, rng in random_grammars():
        for _ in range(4):
            text, chart = "", grammar.start()
            while len(text) < 14 and chart[-1]:
                options = {character: grammar.after(chart, character) for character in CHARACTERS}
                for character, after in options.items():
                    assert constraint.accepts(text + character) == grammar.is_match(after), grammar.gbnf
                character = rng.choice([each for each, after in options.items() if after[-1]] or "a")
                text, chart = text + character, options[character]
                if isinstance(constraint, jfsm.Grammar):  # Texts this short seldom need the recogniser.
                    assert is_match(Earley(constraint._network), list(map(ord, text))) == grammar.is_match(
                        chart
                    )
                    verdicts[grammar.is_match(chart)] += 1
    assert min(verdicts[True], verdicts[False]) > 50


def test_explain_names_the_first_character_that_no_match_has_there():
    kinds = set()
    for grammar, constraint, warned, rng in random_grammars():
        text, chart = "", grammar.start()
        for _ in range(8 * isinstance(constraint, jfsm.Grammar)):
            options = {character: grammar.after(chart, character) for character in CHARACTERS}
            live = {character for character, after in options.items() if after[-1]}
            explanation = constraint.explain(text + "?a")
            assert explanation.startswith(f"Rejected at index {len(text)}"), grammar.gbnf
            expected = explanation.partition("expected ")[2].removesuffix(".")
            assert expected.endswith("the end of the text") == grammar.is_match(chart)
            assert (constraint.explain(text) == "Accepted.") == grammar.is_match(chart)
            named = expected.removesuffix("the end of the text").removesuffix(" or ")
            first = re.escape(named[1]) if named.startswith("'") else named
            assert {each for each in CHARACTERS if named and re.fullmatch(first, each)} == live, explanation
            kinds.add("allow less" in warned)
            if not live:
                break
            text += rng.choice(sorted(live))
            chart = options[text[-1]]
    assert kinds == {True, False}


@pytest.mark.parametrize("layout", [lambda table: table, packed], ids=["classes", "packed"])
def test_rows_mix_grammars_and_automata(layout, tmp_path):
    rng, grammars, built = random.Random(1), [], []
    for kind in [jfsm.Grammar, jfsm.Automaton, jfsm.Grammar] * 2:
        constraint, warned = None, ""
        while not isinstance(constraint, kind) or warned:
            constraint, warned = (grammar := RandomGrammar(rng)).built()
        grammars.append(grammar)
        built.append(constraint)
    built[-1] = jfsm.compile(built[-1], VOCABULARY)
    layout(jfsm.stack(built, VOCABULARY)).save(tmp_path / "table")
    table = jfsm.TokenFSM.load(tmp_path / "table")
    walk(table, grammars, [True] * ROWS, rng)
    walk(table[::-1], grammars[::-1], [True] * ROWS, rng)
