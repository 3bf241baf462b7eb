import itertools
import random
import string

import jax
import pytest

import jfsm
from jfsm.tokens import compiler
from tests.tokens.walks import ABC, END, A, B, allowed_after, vocabulary_of


@pytest.fixture(autouse=True)
def _empty_cache():
    compiler.cache.clear()


def test_equal_languages_and_vocabularies_share_a_table():
    table = jfsm.compile(jfsm.regex("a|b"), ABC)
    assert jfsm.compile(jfsm.choice(["b", "a"]), vocabulary_of("a", "b", "c")) is table


def test_no_stale_table_for_another_vocabulary():
    fsm = jfsm.regex("a?")
    assert allowed_after(jfsm.compile(fsm, jfsm.Vocabulary([b"a", b"b", None, None], 2))) == [0, 2]
    assert allowed_after(jfsm.compile(fsm, jfsm.Vocabulary([b"b", b"a", None, None], 2))) == [1, 2]
    assert allowed_after(jfsm.compile(fsm, jfsm.Vocabulary([b"b", b"a", None, None], 3))) == [1, 3]


def test_the_cache_drops_the_table_used_longest_ago(monkeypatch):
    def table(pattern):
        return jfsm.compile(jfsm.regex(pattern), ABC)

    a, b = table("a"), table("b")
    monkeypatch.setattr(compiler.cache, "max_bytes", 2 * a.nbytes)
    table("a")
    table("c")
    assert table("a") is a
    assert table("b") is not b


def test_a_table_that_lost_an_array_to_donation_is_built_again():
    fsm = jfsm.regex("ab")
    max(jax.tree.leaves(jfsm.compile(fsm, ABC)), key=lambda leaf: leaf.size).delete()
    assert allowed_after(jfsm.compile(fsm, ABC), A) == [B]


def test_a_jitted_call_then_an_eager_one(compile_):
    @jax.jit
    def mask_after(token):
        table = compile_("ab?", ABC)
        return table.allowed(table.advance(table.init(1), token[None]))[0]

    with jax.checking_leaks():
        assert mask_after(A).tolist() == [1, 0, 1, 0]
    assert allowed_after(compile_("ab?", ABC), A) == [END, B]


def test_a_table_fits_the_same_bytes_and_no_others(compile_):
    table = compile_("a", ABC)
    assert jfsm.compile(table, jfsm.Vocabulary(ABC.tokens, [])) is table
    with pytest.raises(jfsm.Error, match="another vocabulary"):
        jfsm.compile(table, vocabulary_of("b", "a", "c"))


def test_an_empty_language():
    with pytest.raises(jfsm.UnsatisfiableError, match="no text at all"):
        jfsm.compile(jfsm.regex("a") & jfsm.regex("b"), ABC)


@pytest.mark.parametrize(
    ("pattern", "pieces", "message"),
    [("a{", ["a"], "bytes b'{'"), ("aaa", ["aa"], "cannot spell"), ("a", [b""], "cannot spell")],
)
def test_a_language_that_the_vocabulary_cannot_spell(pattern, pieces, message):
    with pytest.raises(jfsm.UnsatisfiableError, match=message):
        jfsm.compile(jfsm.regex(pattern), vocabulary_of(*pieces))


def test_arguments_of_the_wrong_kind():
    with pytest.raises(jfsm.Error, match=r"regex.*choice"):
        jfsm.compile("a", ABC)
    with pytest.raises(jfsm.Error, match="not list"):
        jfsm.compile(jfsm.regex("a"), [b"a"])


@pytest.mark.parametrize("limit", [100, 100_000])
def test_the_limit_holds_whether_or_not_the_table_is_cached(limit):
    fsm = jfsm.regex("[ab]{1,50}")
    for _ in range(2):
        with jfsm.limits(max_table_bytes=limit), pytest.raises(jfsm.LimitError, match="max_table_bytes"):
            jfsm.compile(fsm, ABC)
        assert jfsm.compile(fsm, ABC).nbytes > limit


def test_a_dense_table_past_the_limit():
    table = jfsm.compile(jfsm.regex("a{5000}"), jfsm.Vocabulary([b"a"] * 50_000, []))
    with pytest.raises(jfsm.LimitError, match=r"dense table.*max_table_bytes"):
        table.dense()


def test_a_large_sparse_table_is_packed_and_its_long_and_short_rows_agree_with_the_list():
    rng = random.Random(0)
    letters = string.ascii_lowercase
    pieces = [*letters, *map("".join, itertools.product(letters, repeat=2))]
    names = {"".join(rng.choices(letters, k=rng.randint(3, 14))) for _ in range(3000)}
    table = jfsm.compile(jfsm.choice(names), vocabulary_of(*pieces))
    assert "packed" in repr(table)
    prefixes = {name[:end] for name in names for end in range(len(name) + 1)}
    for name in sorted(names)[::300]:
        for end in range(len(name) + 1):
            expected = [END] * (name[:end] in names)
            expected += [id_ for id_, piece in enumerate(pieces, 1) if name[:end] + piece in prefixes]
            assert allowed_after(table, *(1 + letters.index(c) for c in name[:end])) == expected
