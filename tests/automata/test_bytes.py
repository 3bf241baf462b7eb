"""The form over bytes, against Python's UTF-8 codec."""

import random
import re

import numpy as np
import pytest

import jfsm
from jfsm.automata import DEAD, ENDED, START, to_byte_dfa
from tests.automata import patterns


def walk(table, data):
    state = START
    for byte in data:
        state = table[state, byte]
    return state


@pytest.mark.parametrize("seed", range(2))
def test_random_patterns_give_minimal_automata_that_match_as_re(seed):
    rng = random.Random(seed)
    letters = patterns.UNICODE_LETTERS
    texts = [text.encode() for text in [*letters, *patterns.random_texts(rng, letters, 100, 3)]]
    texts += [text[:-1] for text in texts] + [text + b"\x80" for text in texts]
    for _ in range(20):
        pattern = patterns.random_pattern(rng, patterns.UNICODE, rng.randint(1, 2))
        table, accepting = patterns.byte_table(jfsm.regex(pattern))
        for data in texts:
            text = data.decode(errors="ignore")
            expected = text.encode() == data and bool(re.fullmatch(pattern, text))
            assert accepting[walk(table, data)] == expected, (pattern, data)
        if accepting.any():
            # `ENDED` is unused, so it alone is equivalent to another state, `DEAD`.
            assert patterns.count_distinct_states(table, accepting) == len(table) - 1, pattern
            assert ENDED not in table, pattern
            assert set(table.ravel()) | {DEAD, ENDED, START} == set(range(len(table))), pattern


@pytest.mark.parametrize("pattern", [".", r"\w", r"[^\d\s]", r"(?i)[^a-zǅ𐐀]", r"(?ai)[\Wk]"])
def test_every_byte_string_of_one_character(pattern):
    """Lists all that the automaton accepts, so overlong forms and surrogates would show."""
    table, accepting = patterns.byte_table(jfsm.regex(pattern))
    states, spelled, accepted = np.array([START]), np.zeros((1, 0), np.uint8), b""
    for _ in range(4):
        parent, byte = np.nonzero((table > 0)[states])
        states = table[states[parent], byte]
        spelled = np.column_stack([spelled[parent], byte.astype(np.uint8)])
        accepted += spelled[accepting[states]].tobytes()
    assert not table[np.unique(states)].any()
    everything = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "ignore")
    same = accepted.decode() == "".join(re.findall(pattern, everything))
    assert same  # not compared here, where pytest would print a million characters


def test_edges_are_sorted_and_disjoint():
    dfa = to_byte_dfa(jfsm.regex(r"(\w|é🦊)+[^α-ω]"))
    starts, ends = dfa.source * 256 + dfa.low, dfa.source * 256 + dfa.high
    assert (starts <= ends).all()
    assert (ends[:-1] < starts[1:]).all()
    assert dfa.source.min() == START
    assert dfa.target.min() >= START


def test_empty_language_and_empty_text():
    assert to_byte_dfa(jfsm.regex("(?!)")).accepting.tolist() == [False, False]
    assert to_byte_dfa(jfsm.regex("")).accepting.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("pattern", "prefix", "may_follow", "may_end"),
    [
        ("x{1,3}", b"x", b"x", True),
        ("a(bc)?", b"a", b"b", True),
        ("ok", b"ok", b"", True),
        ("(?!ab)[a-c]{2}", b"a", b"ac", False),
        ("ab|cd(?<!d)", b"", b"a", False),
        ("[^α-ω]+", "β".encode()[:1], bytes(range(0x80, 0xB1)), False),
    ],
)
def test_what_may_come_next(pattern, prefix, may_follow, may_end):
    table, accepting = patterns.byte_table(jfsm.regex(pattern))
    state = walk(table, prefix)
    assert np.flatnonzero(table[state]).tolist() == list(may_follow)
    assert accepting[state] == may_end
