import re

import jax
import numpy as np
import pytest

import jfsm
from jfsm import Finish
from tests.decode.toys import TEXT, TOKENIZER, constant, reciting, vocabulary_of

PIECES = ["x", "<", "/", ">", "</", "x<", ">1", "1", "2", "\n", None]
VOCABULARY = vocabulary_of(*PIECES)
SPECIAL, EOS = 10, 11
DIGITS = jfsm.regex("[12]{2}")


def recite(*pieces, fsm=DIGITS, max_tokens=12, **options):
    params = reciting(VOCABULARY, [*map(PIECES.index, pieces), *[EOS] * (12 - len(pieces))])
    return jfsm.generate(params, fsm, [0], max_tokens=max_tokens, **{"think_until": "</>", **options})


def test_the_constraint_and_stop_strings_apply_after_the_marker():
    out = recite(None, "\n", "x<", "<", "/", ">", "2", "1", stop_at="\n")
    assert (out.thinking, out.text, out.lengths, out.finish_reason) == ("\nx<", "21", 8, Finish.END)
    out = recite("\n", "</", ">", "1", "\n", fsm=jfsm.regex("[12\n]+"), stop_at="\n", include_stop=False)
    assert (out.thinking, out.text, out.finish_reason) == ("\n", "1", Finish.STOP)


def test_a_marker_is_forced_from_where_the_row_stands():
    assert recite("x", "x", "x", think_tokens=2).tokens.tolist()[:4] == [0, 0, 4, 3]
    assert recite("x", "x<", "x", think_tokens=2).tokens.tolist()[:4] == [0, 5, 2, 3]
    assert recite("x", think_tokens=0).thinking == ""


def test_a_row_that_never_stops_thinking_has_no_answer():
    out = recite(*"x" * 11, "</")
    assert (out.thinking, out.text, out.matched, out.finish_reason) == (
        "x" * 11 + "</",
        "",
        False,
        Finish.LENGTH,
    )


@pytest.mark.parametrize("fsm", [None, jfsm.regex("[12]*")])
def test_a_row_that_is_still_thinking_is_no_match_even_if_an_empty_answer_would_be(fsm):
    assert not recite(*"x" * 12, fsm=fsm).matched
    assert recite(*"x" * 10, "</", ">", fsm=fsm).matched


@pytest.mark.parametrize("marker", [SPECIAL, EOS])
def test_a_token_as_the_marker(marker):
    params = reciting(VOCABULARY, [7, marker, 8, 8], [0] * 4)
    out = jfsm.generate(params, DIGITS, [[0], [1]], think_until=marker, think_tokens=3, max_tokens=12)
    assert (out.thinking, out.text) == (["1", "xxx"], ["22", "11"])


def test_a_special_token_by_name():
    params = reciting(TEXT, TOKENIZER.encode("hm<mark>ok").ids)
    out = jfsm.generate(params, None, [0], think_until="<mark>", max_tokens=12)
    assert (out.thinking, out.text, out.finish_reason) == ("hm", "ok", Finish.END)


@pytest.mark.parametrize("marker", ["</>", "<x<", ">", SPECIAL])
@pytest.mark.parametrize("think_tokens", [2, 100])
def test_random_rows_split_at_the_first_marker_and_close_in_budget(marker, think_tokens):
    options = {"think_until": marker, "think_tokens": think_tokens, "max_tokens": 8, "close_in_budget": True}
    out = jfsm.generate(
        constant(VOCABULARY, [0] * 12), DIGITS, [0], key=jax.random.key(0), num_samples=500, **options
    )
    assert out.matched.all()
    for ids, length, thinking, text in zip(
        out.tokens.tolist(), out.lengths.tolist(), out.thinking, out.text, strict=True
    ):
        special = "" if isinstance(marker, str) else "@"
        whole = "".join(PIECES[id_] or special for id_ in ids[:length])
        assert [thinking, text] == whole.split(special or marker, 1)
        assert re.fullmatch("[12]{2}", text)
        assert len(thinking) <= 2 * think_tokens
    assert np.unique(out.lengths).size > 1


@pytest.mark.parametrize("marker", ["<mark>yes<end>", "a<mark><mark>", "<mark>a"])
def test_a_marker_may_mix_text_and_special_tokens(marker):
    thought, answer = "<mark>ye<mark>no", "bab"
    whole = TOKENIZER.encode(thought + marker + answer).ids
    params = reciting(TEXT, whole, TOKENIZER.encode("no" * 20).ids)
    options = {"think_until": marker, "think_tokens": 10, "max_tokens": 20}
    out = jfsm.generate(params, jfsm.choice([answer]), [[0], [1]], **options)
    assert (out.thinking, out.text) == (["yeno", "no" * 10], [answer] * 2)
    assert out.tokens[0, : out.lengths[0]].tolist() == whole  # "ab" holds the end of "<mark>a"
    forced = TOKENIZER.decode(out.tokens[1, : out.lengths[1]].tolist(), skip_special_tokens=False)
    assert forced == "no" * 10 + marker + answer
    assert TOKENIZER.token_to_id("<") not in out.tokens[1].tolist()
