"""Lowering skips the tokens and the letters that cannot change a map. The result must be the same."""

import random

import numpy as np
import pytest

import jfsm
from jfsm.automata import DEAD, to_byte_dfa
from jfsm.tokens import token_classes

PIECES = [
    *(character.encode() for character in 'aabqzQZ _-.09"\\\n\x7fé×ह—\u2028中한\ue000🦊'),
    *(b"\xc3", b"\xa9", b"\xe2\x80", b"\xc0\x80", b"\xe0\x80\x80", b"\xed\xa0\x80", b"\xff"),
]


@pytest.mark.parametrize(
    "constraint",
    [
        jfsm.json_schema({"properties": {"ab": {"type": "string"}, "qz_é": {"enum": ["a.b", "aq"]}}}),
        jfsm.json_schema({"type": "string", "maxLength": 3}),
        jfsm.json_schema({"properties": {"ab": {"type": "string", "maxLength": 12}, "qz": {"const": "aQ"}}}),
        *map(jfsm.regex, ['"[^"]{0,12}"', "q{9}[^Z]*", "(?:[a-z]{2})*"]),  # These go by whole levels.
        *map(
            jfsm.regex, ["(?s).*", "[a-z]*", "[a-y ]*Z.*", "[^q]*", "[^\u2028]*", "[^×]*", "[^한]*", "[^ह]*"]
        ),
        *map(jfsm.regex, ["[^Q]*", "[^9]*", "[^ ]*", "[^中]*", "[ -\x7f]*(é[ -\x7f]*)?"]),
    ],
    ids=lambda _: "",
)
def test_each_token_leads_where_its_bytes_do(constraint):
    rng = random.Random(0)
    tokens = [None, b"", *(b"".join(rng.choices(PIECES, k=rng.randint(1, 5))) for _ in range(1500))]
    dfa = to_byte_dfa(constraint)
    step = np.full((256, dfa.states), DEAD)
    for source, low, high, target in zip(dfa.source, dfa.low, dfa.high, dfa.target, strict=True):
        step[low : high + 1, source] = target
    expected = np.full((len(tokens), dfa.states), DEAD)
    for row, token in zip(expected[2:], tokens[2:], strict=True):
        row[:] = np.arange(dfa.states)
        for byte in token:
            row[:] = step[byte, row]

    token_class, next_state = token_classes(dfa, jfsm.Vocabulary(tokens, eos_ids=0))
    np.testing.assert_array_equal(next_state.T[token_class], expected)
    assert next_state.shape[1] == len(np.unique(expected, axis=0))
