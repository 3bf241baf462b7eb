import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from tests.tokens.walks import ABC, END, A, B, C, allowed_after, state_after, vocabulary_of


def test_a_character_spelled_by_partial_tokens_is_reachable(compile_):
    table = compile_("🦊", vocabulary_of(b"\xf0\x9f", b"\xa6", b"\x8a"))
    assert [allowed_after(table, *[1, 2, 3][:n]) for n in range(4)] == [[1], [2], [3], [END]]


def test_a_negated_class_masks_whole_and_partial_characters(compile_):
    table = compile_("[^α-ω]+", vocabulary_of("β", "Δ", b"\xce", b"\xb2", b"\x94"))
    assert allowed_after(table) == [2, 3]
    assert allowed_after(table, 3) == [5]


@pytest.mark.parametrize(
    ("pattern", "ids", "allowed"),
    [
        ("(?!ab)[a-c]{2}", [A], [A, C]),
        ("a{1,3}", [A], [END, A]),
        ("a(bc)?", [A], [END, B]),
        ("ab|cd", [], [A]),
        ("ab", [A, B], [END]),
        ("ab", [A, B, END], [END]),
        ("a*", [A, END], [END]),
        ("", [], [END]),
    ],
)
def test_what_may_follow(compile_, pattern, ids, allowed):
    assert allowed_after(compile_(pattern, ABC), *ids) == allowed


def test_width_fits_the_mask_to_the_logits(compile_):
    table = compile_(".*", vocabulary_of(*"abcdefghi"))
    assert table.allowed(table.init(1), 16).tolist() == [[True] * 10 + [False] * 6]
    assert table.allowed(table.init(1), 4).tolist() == [[True] * 4]


def test_every_end_of_text_id_ends_the_text_and_only_at_a_match(compile_):
    table = compile_("a+", jfsm.Vocabulary([b"a", None, None, b"", b"b", b"c", b"a"], [1, 6]))
    assert allowed_after(table) == [0]
    assert allowed_after(table, 0) == [0, 1, 6]
    assert allowed_after(table, 0, 6) == [1, 6]
    assert allowed_after(table, 6) == []


def test_a_vocabulary_needs_no_end_of_text(compile_):
    table = compile_("a", jfsm.Vocabulary([b"a"], []))
    assert allowed_after(table, 0) == []
    assert table.accepting(state_after(table, [0])).tolist() == [True]


@pytest.mark.parametrize("token", [B, END, -1, -3, 4, 2**32 + A])
def test_a_forbidden_token_is_fatal(compile_, token):
    table = compile_("[ac]+", ABC)
    assert allowed_after(table, token) == allowed_after(table, token, A) == []
    assert table.accepting(state_after(table, [token, A])).tolist() == [False]


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint8, jnp.uint32])
def test_tokens_of_any_integer_type(dtype):
    table = jfsm.compile(jfsm.regex("a"), jfsm.Vocabulary([b"a", b"b", *[None] * 298], 257))
    state = table.advance(table.init(2), jnp.array([0, 1], dtype))
    assert table.accepting(state).tolist() == [True, False]
    assert table.accepting(table.advance(state, jnp.array([1, 1], dtype))).tolist() == [False, False]


def test_dense_arrays_are_the_literal_table():
    table = jfsm.compile(jfsm.regex("ab"), ABC).dense()
    next_state, allow = np.asarray(table.next_state), np.asarray(table.allow)
    after_a = next_state[table.start, A]
    assert allow[[table.start, after_a, next_state[after_a, B]]].tolist() == np.eye(4)[[A, B, END]].tolist()
    np.testing.assert_array_equal(allow, next_state != 0)
    assert not allow[0].any()
    assert table.dense() is table


def test_ordinary_tables_share_one_compilation():
    traces = []

    @jax.jit
    def first_mask(table):
        traces.append(table)
        return table.allowed(table.init(1))[0]

    masks = [first_mask(jfsm.compile(jfsm.regex(p), ABC)).tolist() for p in ("a", "[bc]{1,300}", r"\w*")]
    assert masks == [[0, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]]
    assert len(traces) == 1


def test_vmap_over_rows(compile_):
    table = compile_("ab", ABC)
    masks = jax.vmap(lambda row, id_: table.allowed(table.advance(row, id_)))(table.init(2), np.array([A, B]))
    assert masks.tolist() == [[0, 0, 1, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: table.init(-1), "batch_size"),
        (lambda table: table.init(1.5), "batch_size"),
        (lambda table: table.allowed(table.init(1), -1), "width"),
        (lambda table: table.allowed(np.array([2])), "Expected a state"),
        (lambda table: table.advance(table.init(2), [A]), r"shape \(2,\)"),
        (lambda table: table.advance(table.init(1), [1.0]), "integer tokens"),
        (lambda table: table.advance(table.init(1), ["a"]), "integer tokens"),
        (lambda table: jax.jit(jfsm.TokenFSM.dense)(table), "outside `jax.jit`"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(jfsm.Error, match=message):
        call(jfsm.compile(jfsm.regex("ab"), ABC))


def test_only_a_dense_table_has_the_literal_arrays():
    with pytest.raises(AttributeError, match=r"dense\(\)\.allow"):
        _ = jfsm.compile(jfsm.regex("ab"), ABC).allow
