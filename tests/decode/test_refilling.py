"""`batch_size` and `generate_batches`. `test_drafts.py` crosses them with the other features."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm import Finish, _progress
from jfsm.decode import running
from jfsm.decode.engine import driver
from jfsm.tokens import compiler
from tests.decode.passes import assert_same, model
from tests.decode.toys import Wrapped, constant, random_bound, reciting, tiny_llama, vocabulary_of

LETTERS = vocabulary_of(*"abcd")
KEY = jax.random.key(0)


def test_no_slot_waits_for_a_longer_row():
    batches = []

    def apply(table, ids):
        jax.debug.callback(lambda: batches.append(len(ids)))
        return table[ids]

    lengths = [25, *[3] * 11, 1]
    fsm = [jfsm.regex(f"a{{{length}}}") for length in lengths]
    out = jfsm.generate(jfsm.bind(apply, jnp.eye(5), LETTERS), fsm, [[0]] * 13, batch_size=2, max_tokens=30)
    assert out.lengths.tolist() == out.steps.tolist() == lengths
    jax.effects_barrier()
    assert batches == [2] * (7 + 24)  # Seven read the prompts, and the short rows fit beside the long one.


@pytest.mark.slow
def test_a_model_without_cursors_runs_in_fixed_batches():
    call = Wrapped(tiny_llama()), jfsm.regex("[a-c]{1,9}"), ["one", "and two", "3"]
    options = {"key": KEY, "num_samples": 3, "max_tokens": 9}
    assert_same(jfsm.generate(*call, batch_size=4, **options), jfsm.generate(*call, **options))


@pytest.mark.slow
def test_a_row_that_fails_harms_no_other():
    params = model("gemma3-text")
    embedding, *others = jax.tree.leaves(params)
    broken = jax.tree.unflatten(jax.tree.structure(params), [embedding.at[9].set(jnp.nan), *others])
    ids = np.array(
        [[9] * 6, [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 10**6], [0, 0, 0, 0, 0, 7], [1, 9, 1, 1, 1, 1]] * 2
    )
    table = jfsm.compile(jfsm.regex("[a-z]{7}"), params)

    @functools.partial(jax.jit, static_argnames="batch_size")
    def run(params, ids, batch_size):
        return jfsm.generate(params, table, ids, prompt_mask=ids > 0, max_tokens=8, batch_size=batch_size)

    out = run(broken, ids, 2)
    assert (out.finish_reason == Finish.ERROR).tolist() == [True, False, True, False, True] * 2
    assert_same(out, run(broken, ids, None))


@pytest.mark.slow
def test_traced_tables_and_scan():
    params, ids = random_bound(LETTERS), np.arange(6).reshape(2, 3, 1) % 4
    tables = [jfsm.compile(jfsm.regex(pattern), params) for pattern in ("[ab]{5}", "c")]

    def run(tables, ids, **options):
        fsm = [*tables, jfsm.regex("[bd]+a")]  # The last is neither traced nor compiled.
        return jfsm.generate(params, fsm, ids, key=KEY, num_samples=2, max_tokens=6, **options)

    scanned = jax.jit(
        lambda tables: jax.lax.map(lambda own: run(tables, own, batch_size=4, draft_tokens=2), ids)
    )
    assert_same(jax.tree.map(lambda leaf: leaf[1], scanned(tables)), run(tables, ids[1]))


@pytest.mark.slow
def test_a_waiting_row_streams_all_its_text_after_healing():
    params, fsm = random_bound(vocabulary_of("a", "b", "bbb")), jfsm.regex("a{4}")
    stream = jfsm.stream(params, fsm, [[0, 2], [0, 1]], max_tokens=8, heal=True, batch_size=1, chunk_tokens=1)
    assert ["".join(pieces) for pieces in zip(*stream, strict=True)] == ["aaaa"] * 2


def test_a_bound_function_is_given_one_width():
    params = jfsm.bind(lambda table, ids: table[ids] + jnp.zeros((1, 8, 1)), jnp.eye(5), LETTERS)
    assert jfsm.generate(params, None, [[0] * 3, [1] * 3], max_tokens=5, batch_size=1).text == [
        "a" * 5,
        "b" * 5,
    ]


@pytest.mark.slow
def test_batches_equal_one_call_and_show_progress(capsys, monkeypatch):
    monkeypatch.setattr(running, "_BATCHES", 2)
    prompts = ["a", "bc", "def", "g", "hi"]
    constraints = [jfsm.regex("[a-z]{12}"), None, jfsm.choice(["yes", "no"]), None, jfsm.regex("[0-9]+")]
    options = {"key": KEY, "max_tokens": 14, "num_samples": 2}
    batches = list(jfsm.generate_batches(tiny_llama(), constraints, prompts, batch_size=2, **options))
    assert [batch.tokens.shape for batch in batches] == [(2, 2, 14), (2, 2, 14), (1, 2, 14)]
    whole = jfsm.generate(tiny_llama(), constraints, prompts, **options)
    assert_same(jax.tree.map(lambda *parts: np.concatenate(parts), *batches), whole)
    assert "5/5" in capsys.readouterr().err


def test_an_interrupt_comes_within_a_few_passes_and_keeps_the_finished_batches(monkeypatch):
    def interrupted(*arguments):
        if len(chunks) == 2:
            raise KeyboardInterrupt
        chunks.append(next_chunk(*arguments))
        return chunks[-1]

    next_chunk, chunks, results = driver._run, [], []
    monkeypatch.setattr(driver, "_run", interrupted)
    fsm = [jfsm.regex("a"), jfsm.regex("a{99}")]
    with pytest.raises(KeyboardInterrupt):
        results.extend(jfsm.generate_batches(reciting(LETTERS, [0]), fsm, [[0], [0]], batch_size=1))
    assert [batch.text for batch in results] == [["a"]]
    assert chunks[-1][0][0].lengths.sum() == 16


def numbers(count):
    return [jfsm.choice([f"{number}"]) for number in range(count)]


DIGITS = constant(vocabulary_of(*"0123456789"), [0] * 11)


@pytest.mark.slow
def test_more_constraints_run_than_one_table_can_hold(monkeypatch, capsys):
    def stack(tables, rows):
        stacked.append(len(tables))
        return concatenate(tables, rows)

    concatenate, stacked = compiler.concatenate, []
    monkeypatch.setattr(compiler, "concatenate", stack)
    call, expected = (DIGITS, numbers(1000), [[0]] * 1000), [f"{number}" for number in range(1000)]
    monkeypatch.setattr(_progress, "_PATIENCE", -1)
    capsys.readouterr()
    batches = jfsm.generate_batches(*call, max_tokens=4, progress=False)
    assert [text for batch in batches for text in batch.text] == expected
    assert not capsys.readouterr().err
    assert jfsm.generate(*call, max_tokens=4, batch_size=16).text == expected
    assert max(stacked) == 128


@pytest.mark.slow
def test_many_constraints_with_samples_under_jit():
    options = {"batch_size": 8, "max_tokens": 4, "heal": False, "num_samples": 2, "key": KEY}
    out = jax.jit(lambda ids: jfsm.generate(DIGITS, numbers(130), ids, **options))(np.zeros((130, 1), int))
    assert out.text == [[f"{number}"] * 2 for number in range(130)]


def test_each_of_many_constraints_is_checked_before_the_first_batch():
    with pytest.raises(jfsm.UnsatisfiableError, match="Constraint 200: The vocabulary cannot spell"):
        jfsm.generate_batches(DIGITS, [*numbers(200), jfsm.regex("x")], [[0]] * 201)
    with pytest.raises(jfsm.UnsatisfiableError, match="of row 200 takes 5 tokens"):
        jfsm.generate_batches(
            DIGITS, [*numbers(200), jfsm.regex("1{5}")], [[0]] * 201, max_tokens=4, close_in_budget=True
        )
    with pytest.raises(jfsm.Error, match="200 constraints for 3 prompts"):
        jfsm.generate_batches(DIGITS, numbers(200), [[0]] * 3)


@pytest.mark.parametrize("value", [0, 1.5, "2"])
def test_bad_sizes_are_refused(value):
    with pytest.raises(jfsm.Error, match="`batch_size` must be an integer"):
        jfsm.generate(DIGITS, None, [0], batch_size=value)
