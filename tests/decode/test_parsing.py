import dataclasses
import pickle
import re

import jax.numpy as jnp
import pytest

import jfsm
from tests.decode.toys import Script, reciting, vocabulary_of

LISTS = reciting(vocabulary_of("[", "1", ",", "]"), [0, 1, 3], [0, 1, 2, 1, 3])
LIST = jfsm.regex(r"\[(?P<first>1)(?P<rest>(,1)+)?\]")


def saying(*texts, **options):
    model = reciting(vocabulary_of(*texts), *([row] for row in range(len(texts))))
    return jfsm.generate(model, None, [[row] for row in range(len(texts))], max_tokens=2, **options)


def test_the_batch_keeps_its_shape_and_a_bad_row_is_named():
    whole = jfsm.generate(LISTS, LIST, [[0], [1]], max_tokens=5)
    assert whole.parse(tuple[int, ...]) == [(1,), (1, 1)]
    assert whole.parse({"type": "array"}) == [[1], [1, 1]]
    assert jfsm.generate(LISTS, LIST, [1], max_tokens=5).parse(list[int]) == [1, 1]
    with pytest.raises(jfsm.Error, match=r"Row 0 does not parse: 1 at \$\[0\] is not a valid str"):
        whole.parse(list[str])


def test_a_row_that_was_cut_off():
    cut = jfsm.generate(LISTS, LIST, [[0], [1]], max_tokens=4)
    with pytest.raises(jfsm.Error, match=r"Row 1 was cut off.*Raise `max_tokens`"):
        cut.parse(list[int])
    assert cut.parse(list[int], errors="none") == [[1], None]
    assert cut.parse(LIST, errors="none") == [{"first": "1", "rest": None}, None]


def test_a_number_that_was_cut_is_not_another_number():
    params, fsm = reciting(vocabulary_of("1"), [0] * 6, [0] * 3), jfsm.json_schema(int)
    cut = jfsm.generate(params, fsm, [[0], [0]], max_tokens=4)
    assert (cut.text, cut.matched.tolist()) == (["1111"] * 2, [True] * 2)
    with pytest.raises(jfsm.Error, match="Row 0 was cut off"):
        cut.parse(int)
    closed = jfsm.generate(params, [fsm, None], [[0], [0]], max_tokens=4, close_in_budget=True)
    assert closed.parse(int, errors="none") == [1111, None]
    assert jfsm.generate(params, jfsm.regex("1{4}"), [[0], [0]], max_tokens=4).parse(int) == [1111] * 2


def test_a_free_row_that_ran_out():
    out = jfsm.generate(LISTS, None, [[0], [1]], max_tokens=4, num_samples=2)
    with pytest.raises(jfsm.Error, match=r"Row \(1, 0\) was cut off.*`max_tokens`"):
        out.parse(list[int])
    assert out.parse(list[int], errors="none") == [[[1], [1]], [None, None]]


def test_a_row_that_ended_in_an_error_holds_no_answer():
    model = Script(jnp.array([[[1.0, 0.0], [jnp.nan, 0.0]]]), vocabulary_of("7"))
    out = jfsm.generate(model, jfsm.regex("7+"), [0], max_tokens=4)
    assert out.text == "7"
    with pytest.raises(jfsm.Error, match=r"The text ended in `Finish\.ERROR`"):
        out.parse(int)
    assert out.parse(int, errors="none") is None


@pytest.mark.parametrize(
    ("pattern", "text", "groups"),
    [
        (jfsm.regex(r"(?P<a>[0-9]+?)(?P<b>[0-9]*)"), "123", {"a": "1", "b": "23"}),
        (jfsm.regex(r"(?P<a>[0-9]+)(?P<b>[0-9]*)"), "123", {"a": "123", "b": ""}),
        (jfsm.regex(r"(?P<word> yes ) \.", re.I | re.X), "YES.", {"word": "YES"}),
        (re.compile(r"(?P<all>.*)", re.S), "a\nb\0", {"all": "a\nb\0"}),
        (jfsm.regex(r"(?P<first>\p{Lu})(?P<rest>[\p{Ll}-]+)"), "Éa-é", {"first": "É", "rest": "a-é"}),
    ],
)
def test_named_groups(pattern, text, groups):
    out = saying(text)
    assert out.parse(pattern) == out.parse(pickle.loads(pickle.dumps(pattern))) == [groups]


def test_a_text_that_does_not_match_is_refused_without_backtracking():
    with pytest.raises(jfsm.Error, match="Row 1 does not parse: Rejected at index 200"):
        saying("ab", "a" * 200 + "c").parse(jfsm.regex("(?P<run>(a+)+)b"))


@pytest.mark.parametrize(
    ("schema", "errors", "message"),
    [
        (jfsm.regex("(a)"), "none", "has none"),
        (LIST + LIST, "none", "a combination keeps no groups"),
        (jfsm.json_schema(int), "none", "give it the schema or the type"),
        ("(?P<a>a)", "none", "not valid JSON"),
        (int, "ignore", "`errors` of `parse`"),
        (int, None, "`errors` of `parse`"),
    ],
)
def test_a_bad_call_raises_whatever_the_rows_hold(schema, errors, message):
    with pytest.raises(jfsm.Error, match=message):
        saying("1").parse(schema, errors=errors)


def test_a_failed_assertion_costs_only_its_row():
    @dataclasses.dataclass
    class Even:
        n: int

        def __post_init__(self):
            assert self.n % 2 == 0

    assert saying('{"n": 1}', '{"n": 2}').parse(Even, errors="none") == [None, Even(2)]
