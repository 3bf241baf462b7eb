import itertools

import jax
import numpy as np
import pytest

import jfsm
from tests.tokens.walks import ABC, vocabulary_of

VOCABULARY = jfsm.Vocabulary([None, b"a", b"b", b"c", b"ab", None], eos_ids=0)
PATTERNS = ["a(bc)?", "[bc]{1,2}", "(ab)*", "[bc][bc]?"]
WALKS = np.array(list(itertools.product(range(6), repeat=3)))


@jax.jit
def masks_along(table, walks):
    def step(state, tokens):
        return table.advance(state, tokens), table.allowed(state)

    return jax.lax.scan(step, table.init(len(walks)), walks.T)[1].swapaxes(0, 1)


@pytest.fixture
def table(in_layout):
    first, *others = map(jfsm.regex, PATTERNS)
    return in_layout(jfsm.stack([in_layout(jfsm.compile(first, VOCABULARY)), *others, None], VOCABULARY))


def test_each_row_follows_its_own_constraint(table):
    rows = np.random.default_rng(0).integers(0, len(PATTERNS), len(WALKS))
    alone = np.array([masks_along(jfsm.compile(jfsm.regex(p), VOCABULARY), WALKS) for p in PATTERNS])
    picked = jax.jit(lambda table, rows: masks_along(table[rows], WALKS))(table, rows)
    np.testing.assert_array_equal(picked, alone[rows, np.arange(len(WALKS))])


def test_a_free_row_allows_special_tokens_too(table):
    assert masks_along(table[-1], np.array([[5, 1, 4]])).all()


def test_a_traced_index_out_of_range_is_a_dead_row(table):
    masks = jax.jit(lambda rows: table[rows].allowed(table[rows].init(2)))(np.array([0, 5]))
    assert masks.any(axis=1).tolist() == [True, False]


@pytest.mark.parametrize("index", [slice(None), 2])
def test_a_stack_survives_a_file(table, index, tmp_path):
    table[index].save(tmp_path / "stack")
    loaded = jfsm.TokenFSM.load(tmp_path / "stack")
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, table[index])


def test_equal_constraints_are_stored_once_and_stacks_are_cached():
    table = jfsm.stack(map(jfsm.regex, PATTERNS), VOCABULARY)
    assert table.start[1] == table.start[3] != table.start[0]
    assert jfsm.stack(map(jfsm.regex, PATTERNS), VOCABULARY) is table


def test_a_row_of_one_stack_can_join_another():
    row = jfsm.stack(map(jfsm.regex, PATTERNS), VOCABULARY)[2]
    np.testing.assert_array_equal(
        masks_along(jfsm.stack([None, row], VOCABULARY)[1], WALKS), masks_along(row, WALKS)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: jfsm.stack([], ABC), "empty"),
        (lambda table: jfsm.stack(table, ABC), "list of constraints"),
        (lambda table: jfsm.stack([table], ABC), "one constraint"),
        (lambda table: jfsm.stack(["a"], ABC), "regex"),
        (lambda table: jfsm.stack([None, jfsm.regex("z")], ABC), "Constraint 1: .*cannot spell"),
        (lambda table: jfsm.stack([table[0]], vocabulary_of("b", "a", "c")), "another vocabulary"),
        (lambda table: table[[0, 2]], "out of range"),
        (lambda table: table[0.5], "integer"),
        (lambda table: table[0][0], "jfsm.stack"),
        (lambda table: table.init(3), "2 rows"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jfsm.Error, match=message):
        call(jfsm.stack([jfsm.regex("a"), None], ABC))
