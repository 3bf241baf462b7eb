import random
import re

import pytest

import jfsm


def runs(pieces):
    return {"".join(pieces[first:end]) for end in range(len(pieces) + 1) for first in range(end)}


def test_it_is_the_choice_among_all_runs():
    rng = random.Random(0)
    for _ in range(300):
        text = "a" + "".join(rng.choices("aab é1 ,\n", k=rng.randint(0, 24)))
        text = "".join(rng.sample(text, len(text)))
        quotations = [run for run in runs(re.findall(r"\w+|\W", text)) if run == run.strip()]
        assert jfsm.substring(text) == jfsm.choice(quotations), text
        assert jfsm.substring(text, by="characters") == jfsm.choice(runs(text)), text


@pytest.mark.parametrize(
    ("text", "whole", "cut"),
    [
        ("cafe\u0301 noir", "cafe\u0301", "cafe"),
        ("नमस्ते दुनिया", "नमस्ते", "नम"),
        ("我爱Python语言", "爱Python语", "Py"),
        ("กินข้าว", "ข้าว", "ข"),
        ("\ufeffone\r\ntwo", "one\r\ntwo", "one\r\n"),
    ],
)
def test_a_word_keeps_its_marks_and_each_ideograph_is_one(text, whole, cut):
    assert jfsm.substring(text).accepts(whole)
    assert not jfsm.substring(text).accepts(cut)


@pytest.mark.parametrize("by", ["words", "characters"])
@pytest.mark.parametrize("words", [["a"], ["ab", "ba", "c"]])
def test_states_grow_no_faster_than_a_repetitive_text(by, words):
    text = " ".join(random.Random(0).choices(words, k=5000))
    with jfsm.limits(max_states=3 * len(text)):
        quotation = jfsm.substring(text, by=by)
    assert quotation.accepts(text.partition(" ")[2])
    assert not quotation.accepts(f"{text} {words[0]}")


@pytest.mark.parametrize(
    ("text", "by", "message"),
    [
        (" \n", "words", "something in it"),
        ("", "characters", "something in it"),
        (b"a", "words", "must be a str"),
        ("\ud800", "words", "surrogate"),
        ("a", "chars", "`by` must be"),
    ],
)
def test_bad_input_is_named(text, by, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.substring(text, by=by)
