"""Tokens by id and by exclusion, in tables with and without a stack."""

import re

import numpy as np
import pytest

import jfsm
from scripts.llguidance_agreement import byte_vocabulary

TOKENS = [None, None, None, b"a", b"b", b"ab", b"(", b")", b"a", b"a)"]  # 3 and 8 are twins
VOCABULARY = jfsm.Vocabulary(TOKENS, eos_ids=0)
ALL = set(range(1, len(TOKENS)))
NAMED = byte_vocabulary(("<think>", "</think>"))
EOS, THINK, END = 256, 257, 258


def masks(constraint, ids, vocabulary=VOCABULARY):
    """Before each of these tokens, and after the last."""
    table = jfsm.compile(constraint, vocabulary)
    states = [table.init(1)]
    for id_ in ids:
        states.append(table.advance(states[-1], [id_]))
    return [set(np.flatnonzero(table.allowed(state)[0]).tolist()) for state in states]


@pytest.mark.parametrize(
    ("grammar", "ids", "allowed"),
    [
        ('root ::= <[1]> "a"', [1, 3], [{1}, {3, 8}, {0}]),
        ("root ::= !<[1]> !<[2,4-9]>", [5, 3], [ALL - {1}, {1, 3}, {0}]),
        ('root ::= <[1-2]> "a" | <[2]> "b"', [2, 4], [{1, 2}, {3, 4, 8}, {0}]),
        # In llama.cpp a token that is named is never text. In XGrammar it stays so.
        ('root ::= <[3]> "a"', [3, 8], [{3}, {8}, {0}]),
        ('root ::= Token(3) "a"', [3, 3], [{3}, {3, 8}, {0}]),
        ("root ::= ExcludeToken(3, 4)* Token(4)", [8, 4], [ALL - {3}, ALL - {3}, {0}]),
        ('root ::= "(" root ")" | <[3]> "a"', [6, 3, 9], [{3, 6}, {3, 6}, {8, 9}, {0}]),
        ('root ::= "(" root ")" | Token(3) "a"', [6, 3, 9], [{3, 6}, {3, 6}, {3, 8, 9}, {0}]),
        ('root ::= "(" root ")" | "b" !<[8]>', [6, 4, 7, 7], [{4, 6}, {4, 6}, ALL - {8}, {7}, {0}]),
        ('root ::= <[0-1]> "a" <[0-1]>', [1, 3], [{1}, {3, 8}, {0, 1}]),
    ],
)
def test_masks(grammar, ids, allowed):
    assert masks(jfsm.from_gbnf(grammar), ids) == allowed


def test_llguidance_keeps_a_token_of_text_as_text():
    grammar = jfsm.from_lark('start: <[3]> "a" <[^1,5-9]> <[*]>')
    assert masks(grammar, [3, 3, 2, 9]) == [{3}, {3, 8}, {2, 3, 4}, ALL, {0}]


@pytest.mark.parametrize("end", ["</think>", f"<[{END}]>"])
def test_thinking(end):
    grammar = jfsm.from_gbnf(f'root ::= <think> (!{end})* {end} "a"')
    first, *thinking, answer = masks(grammar, [THINK, ord("x"), THINK, END], NAMED)
    assert (first, answer) == ({THINK}, {ord("a")})
    assert all(each >= {*range(128), THINK, END} and EOS not in each for each in thinking)
    assert grammar.accepts([jfsm.special("<think>"), "Hm.", jfsm.special(end), "a"])


def test_text_may_follow_any_number_of_other_tokens():
    grammar = jfsm.from_gbnf('root ::= !<[1]>* "ab"')
    assert masks(grammar, [2, 5, 4]) == [ALL - {1}, ALL - {1}, ALL - {1} | {0}, ALL - {1}]


def test_tables_are_cached_by_the_names_of_tokens():
    grammar, swapped = jfsm.from_gbnf("root ::= !<think>"), byte_vocabulary(("</think>", "<think>"))
    assert [masks(grammar, [], each)[0] - {*range(256)} for each in (NAMED, swapped)] == [{END}, {THINK}]


@pytest.mark.parametrize(
    ("grammar", "kind", "message"),
    [
        ("root ::= <[259]>", jfsm.Error, "<[259]>, and the vocabulary's ids end at 258"),
        ('root ::= <[256]> "a"', jfsm.UnsupportedError, "is an end-of-text id"),
        ('root ::= "a"+ !<think>', jfsm.UnsupportedError, "<think>' holds tokens of text"),
        ('root ::= <[257]> "a" | <think>', jfsm.UnsupportedError, "The token 257 is"),
    ],
)
def test_what_a_table_cannot_follow(grammar, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        jfsm.compile(jfsm.from_gbnf(grammar), NAMED)
