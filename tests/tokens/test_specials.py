"""Tables of automata that name special tokens."""

import pathlib

import numpy as np
import pytest
import safetensors

import jfsm
from jfsm import literal, special
from jfsm.tokens.lowering import lower
from tests.decode import toys

TOKENIZER = toys.byte_tokenizer("<b>")
VOCABULARY = jfsm.Vocabulary.from_tokenizer(TOKENIZER, eos_ids=[256, 257])
ENDING = literal("a") + special("<end>")


def masks(table, *names):
    """Before each of these tokens, and after the last."""
    state, found = table.init(1), []
    for name in [*names, None]:
        found.append({TOKENIZER.id_to_token(id_) for id_ in np.flatnonzero(table.allowed(state)[0])})
        state = name and table.advance(state, [TOKENIZER.token_to_id(name)])
    return found


def version(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["version"]


def test_a_special_token_is_allowed_only_where_it_is_named(in_layout, tmp_path):
    table = in_layout(jfsm.compile(literal("a") + special("<mark>").repeat(1, 2, sep="b"), VOCABULARY))
    table.save(tmp_path / "table")
    ends = {"<eos>", "<end>"}
    for each in table, jfsm.TokenFSM.load(tmp_path / "table"):
        assert masks(each, "a", "<mark>", "b", "<mark>") == [
            {"a"},
            {"<mark>"},
            {"b", *ends},
            {"<mark>"},
            ends,
        ]
    assert table.distance(table.init(1)).tolist() == [2]
    assert version(tmp_path / "table") == "1"


def test_a_table_in_parts_has_the_same_moves(monkeypatch):
    monkeypatch.setattr(lower, "_MAX_MOVES_IN_ONE_PART", 1)
    table = jfsm.compile(
        special("<mark>") + jfsm.regex("[a-z]{2}") + special("<mark>") + literal("!"), VOCABULARY
    )
    assert len(table._to_host("test").token_class) == 2
    first, letters, _, last, _ = masks(table, "<mark>", "a", "b", "<mark>")
    assert (first, len(letters), last) == ({"<mark>"}, 26, {"<mark>"})


def test_an_added_token_is_a_symbol_where_the_automaton_names_it_and_otherwise_text():
    assert masks(jfsm.compile(literal("<b>"), VOCABULARY)) == [{"<", "<b>"}]
    table = jfsm.compile(special("<b>") + literal("<b>"), VOCABULARY)
    assert masks(table, "<b>") == [{"<b>"}, {"<"}]


def test_an_end_of_text_id_may_be_the_last_symbol(in_layout, tmp_path):
    table = in_layout(jfsm.compile(ENDING, VOCABULARY))
    table.save(tmp_path / "table")
    kept = jfsm.TokenFSM.load(pathlib.Path(__file__).with_name("format-2.safetensors"))
    for each in table, jfsm.TokenFSM.load(tmp_path / "table"), kept:
        assert masks(each, "a", "<end>") == [{"a"}, {"<end>"}, {"<eos>", "<end>"}]
    assert version(tmp_path / "table") == "2"


def test_rows_of_a_stack_write_and_score_their_special_tokens():
    model = toys.constant(VOCABULARY, np.zeros(len(VOCABULARY)))
    constraints = [ENDING, special("<mark>") + literal("a")]
    out = jfsm.generate(model, constraints, [[0], [0]], max_tokens=2, close_in_budget=True)
    assert [TOKENIZER.decode(ids, False) for ids in out.tokens.tolist()] == ["a<end>", "<mark>a"]
    assert (out.text, out.matched.tolist()) == (["a", "a"], [True, True])
    scores = jfsm.score(model, constraints, [[0], [0]], ["a<end>", "a"])
    assert scores.logprobs.sum(axis=1).tolist() == [0, -np.inf]


def test_equal_vocabularies_that_name_their_tokens_differently_share_no_table():
    other = toys.byte_tokenizer()
    renamed = type(other).from_str(other.to_str().replace("<mark>", "@@").replace("<end>", "<mark>"))
    tables = [
        jfsm.compile(special("<mark>"), jfsm.Vocabulary.from_tokenizer(t, eos_ids=256))
        for t in (other, renamed)
    ]
    assert [int(table.allowed(table.init(1)).argmax()) for table in tables] == [258, 257]


@pytest.mark.parametrize(
    ("constraint", "vocabulary", "message"),
    [
        (special("<marks>"), VOCABULARY, "no special token '<marks>'. The nearest is '<mark>'"),
        (special("a"), VOCABULARY, "no special token 'a'. For text"),
        (special("<mark>"), toys.vocabulary_of("a"), "made from bytes"),
        (ENDING + literal("b"), VOCABULARY, "'<end>' is an end-of-text id"),
    ],
)
def test_what_cannot_be_compiled_is_named(constraint, vocabulary, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.compile(constraint, vocabulary)
