"""What jfsm's objects show in a terminal and in a notebook."""

import dataclasses
import functools
import itertools
import pathlib
import re
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
import regex
from IPython.core.formatters import DisplayFormatter

import jfsm
from jfsm.automata import automaton

MARKUP = "<script>&\"'</svg>"
VOCABULARY = jfsm.Vocabulary([None, b"a", b"b", MARKUP.encode(), b"\x1b\n", b"|"], eos_ids=0)


def shown(value):
    """By MIME type, as a notebook gets it."""
    return DisplayFormatter().format(value)[0]


def drawn(fsm, tag):
    return list(ElementTree.fromstring(shown(fsm)["image/svg+xml"]).iterfind(f".//{{*}}{tag}"))


@pytest.mark.parametrize(
    ("pattern", "labels", "circles"),
    [
        ("", [], 2),
        ("(abc)*", ["abc"], 2),
        ("yes|no way", ["no␣way", "yes"], 3),
        (r"\w+(\n\D)?", [r"\D", r"\n", r"\w", r"\w"], 6),
        (r"[^\]a-c]\x00.?", [r"[^\]a-c]", r"[^\n]", r"\x00"], 6),
        (re.escape(MARKUP), [MARKUP], 3),
    ],
)
def test_a_small_automaton_draws_its_edges_and_states(pattern, labels, circles):
    assert sorted(text.text for text in drawn(jfsm.regex(pattern), "text")) == sorted(labels)
    assert len(drawn(jfsm.regex(pattern), "circle")) == circles


@pytest.mark.parametrize("fsm", [jfsm.regex("(a|b)*a(a|b){3}"), jfsm.json_schema(list[str])])
def test_states_do_not_overlap(fsm):
    centres = {complex(float(c.get("cx")), float(c.get("cy"))) for c in drawn(fsm, "circle")}
    assert len(centres) > 8
    assert all(abs(a - b) > 22 for a, b in itertools.combinations(centres, 2))


def test_a_large_automaton_gives_a_summary_without_being_minimised(monkeypatch):
    fsm = jfsm.from_gbnf('root ::= "a"{2,400}')
    counted = jfsm.json_schema({"type": "string", "maxLength": 9000})
    assert re.fullmatch(r"Automaton\([0-9]+ states, 1 frames\)", shown(counted)["text/plain"])
    monkeypatch.setattr(automaton, "minimized", None)
    (summary,) = shown(fsm).values()
    assert re.fullmatch(r"""Automaton\(up to [0-9,]+ states, such as 'aa'\)""", summary)
    assert shown(jfsm.regex("[0-9]{40}")) == {"text/plain": f"Automaton(41 states, such as '{'0' * 40}')"}
    assert shown(jfsm.regex("a") & jfsm.regex("b")) == {"text/plain": "Automaton(no text)"}


@pytest.mark.parametrize("pattern", [r"a(bc)?", r"(ab|c)*\]", r"[^a]b{2,}|c", r"[a^\]]+c|bb"])
def test_explain_agrees_with_partial_matching(pattern):
    def can_go_on(text):
        return regex.fullmatch(pattern, text, partial=True) is not None

    for text in map("".join, itertools.chain(*(itertools.product("abc]", repeat=n) for n in range(5)))):
        message = jfsm.regex(pattern).explain(text)
        if re.fullmatch(pattern, text):
            assert message == "Accepted."
            continue
        index = max(n for n in range(len(text) + 1) if can_go_on(text[:n]))
        assert re.match(rf"Rejected at index {index}\b", message)
        expected = message.split("expected ")[1].removesuffix(".").split(" or ")
        assert ("the end of the text" in expected) == bool(re.fullmatch(pattern, text[:index]))
        for character in "abc]^\n":
            if expected[0].startswith("["):
                named = bool(re.fullmatch(expected[0], character))
            else:
                named = expected[0].startswith(f"'{character}")
            assert named == can_go_on(text[:index] + character)


def test_explain_names_whole_words_and_takes_any_text():
    fsm = jfsm.json_schema({"properties": {"colour": {"const": 1}}, "required": ["colour"]})
    assert fsm.explain('{"color": 1}').endswith("""after '{"colo': found 'r', expected 'ur":'.""")
    assert fsm.explain(b"\xff").startswith(r"Rejected at index 0: found '\udcff'")
    assert len(jfsm.regex("a*").explain("a" * 10_000 + "b")) < 150
    assert "no text" in (fsm - fsm).explain("")
    with pytest.raises(jfsm.Error, match="`explain` takes str"):
        fsm.explain(None)


def bigram(weights, tokens):
    return weights[tokens]


def test_params_and_tables_show_sizes_and_no_values():
    weights = np.full((6, 6), 0.125, np.float32)
    assert shown(jfsm.bind(bigram, weights, VOCABULARY)) == {
        "text/plain": "Bound(bigram, 36 weights, 6 tokens)"
    }
    assert "0.125" not in repr(jfsm.bind(functools.partial(bigram, weights), {}, VOCABULARY))
    (loaded,) = shown(jfsm.load(pathlib.Path(__file__).parent.parent / "models/llama")).values()
    assert re.fullmatch(r"Decoder\(llama, .* float32 weights, .{,50}\)", loaded)
    table = jfsm.compile(jfsm.regex("ab"), VOCABULARY)
    assert re.fullmatch(
        rf"TokenFSM\(\d+ states, 6 tokens, \d+ classes, {table.nbytes:,} bytes\)", repr(table)
    )


@pytest.fixture(scope="module")
def rows():
    params = jfsm.bind(bigram, np.zeros((6, 6), np.float32), VOCABULARY)
    constraints = [jfsm.choice([text]) for text in (MARKUP + "\x1b\n", "aaaa", "ab|a")]
    return jax.device_get(jfsm.generate(params, constraints, [[1]] * 3, max_tokens=3, stop_at="|"))


def test_a_generation_shows_each_text_and_why_it_ended(rows):
    first = repr(MARKUP + "\x1b\n")
    assert repr(rows).splitlines() == [
        "Generation(3 rows, 1 STOP, 1 END, 1 LENGTH)",
        f"  [0]  END, 2 tokens               {first}",
        "  [1]  LENGTH, 3 tokens, no match  'aaa'",
        "  [2]  STOP, 3 tokens, no match    'ab|'",
    ]
    page = ElementTree.fromstring(shown(rows)["text/html"])
    assert [cell.text for cell in page.iter("code")][:3] == ["[0]", first, "END, 2 tokens"]
    assert repr(jax.tree.map(lambda leaf: leaf[2], rows)).endswith("\n  STOP, 3 tokens, no match  'ab|'")


def test_a_generation_shows_beams_and_thinking(rows):
    scores, thought = np.array([-1.5, -2, -np.inf]), np.array([0, 2, 0])
    lines = repr(dataclasses.replace(rows, scores=scores, _text_start=thought)).splitlines()
    assert "score -1.50" in lines[1]
    assert lines[2].endswith("thinking 'aa', then 'a'")
    assert "empty slot" in lines[3]


def test_a_large_generation_shows_its_first_rows_and_counts_all(rows):
    many = jax.tree.map(lambda leaf: np.stack([leaf] * 1000), rows)
    lines = repr(many).splitlines()
    assert lines[0] == "Generation(1,000 × 3 rows, 1,000 STOP, 1,000 END, 1,000 LENGTH)"
    assert lines[20].startswith("  [6, 1]  LENGTH")
    assert lines[21:] == ["  … 2,980 more rows"]
    assert "2,980 more rows" in shown(many)["text/html"]


def test_a_generation_without_rows_to_read_still_has_a_repr(rows):
    traced = []
    shapes = jax.eval_shape(lambda rows: traced.append(repr(rows)) or rows, rows)
    assert traced == [repr(shapes)] == ["Generation(tokens=int32[3, 3], ...)"]
    for change in (np.shape, np.sum, np.zeros_like, np.float32, lambda _: None, lambda _: 0):
        changed = jax.tree.map(change, rows)
        assert repr(changed).startswith("Generation(tokens=")
        assert changed._repr_html_() is None
