"""A constraint for each row, and several samples for each prompt."""

import dataclasses

import jax
import numpy as np
import pytest

import jfsm
from tests.decode.toys import Script, Wrapped, constant, random_bound, tiny_llama, vocabulary_of

VOCABULARY = vocabulary_of("a", "b", "c", "ab", None)
PARAMS = constant(VOCABULARY, [0, 0, 0, 0, 0, -1])
PATTERNS = ["a+b", None, "[bc]{5}", "a+b"]
CONSTRAINTS = [pattern and jfsm.regex(pattern) for pattern in PATTERNS]
KEYS = jax.random.split(jax.random.key(0), 4)
OPTIONS = {"max_tokens": 9, "stop_at": "ccc", "close_in_budget": True}


def sample(fsm, key, **options):
    return jfsm.generate(PARAMS, fsm, np.zeros((len(key), 1), int), key=key, **OPTIONS, **options)


def assert_same(one, other):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), one, other)


@pytest.mark.slow
def test_a_row_is_the_same_alone_and_in_any_mixed_batch():
    alone = [sample(fsm, KEYS[row : row + 1]) for row, fsm in enumerate(CONSTRAINTS)]
    assert 4 in alone[1].tokens[0]  # A free row may write special tokens.
    for order in ([0, 1, 2, 3], [2, 3, 1, 1]):
        mixed = sample([CONSTRAINTS[row] for row in order], KEYS[np.array(order)])
        assert_same(mixed, jax.tree.map(lambda *rows: np.concatenate(rows), *(alone[row] for row in order)))


def test_rows_of_a_stack_are_picked_by_traced_indices():
    @jax.jit
    def run(table, indices):
        return jax.lax.scan(lambda _, index: (None, sample(table[index], KEYS)), None, indices)[1]

    out = run(jfsm.stack(CONSTRAINTS, PARAMS), np.array([[0, 1, 2, 3], [2, 9, 2, 2]]))
    assert_same(jax.tree.map(lambda leaf: leaf[0], out), sample(CONSTRAINTS, KEYS))
    assert (out.finish_reason[1] == jfsm.Finish.ERROR).tolist() == [False, True, False, False]


def test_each_sample_continues_its_own_prompt():
    params = tiny_llama()
    out = jfsm.generate(params, None, ["one", "and two"], num_samples=3, key=KEYS[0], max_tokens=4)
    assert len({str(row) for row in out.tokens.reshape(6, -1)}) == 6
    for prompt, tokens, logprobs in zip(["one", "and two"], out.tokens, out.model_logprobs, strict=True):
        whole = np.hstack([[params.tokenizer.encode(prompt).ids] * 3, tokens])
        expected = np.asarray(jax.nn.log_softmax(params.forward(whole, whole >= 0)))[:, -5:-1]
        np.testing.assert_allclose(
            logprobs, np.take_along_axis(expected, tokens[..., None], 2)[..., 0], atol=1e-4
        )


def test_a_prompt_is_read_once_and_the_model_may_copy_its_own_cache():
    batch_sizes = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class BatchLast(Wrapped):
        def prefill(self, tokens, mask, max_len):
            batch_sizes.append(len(tokens))
            logits, cache = super().prefill(tokens, mask, max_len)
            return logits, jax.tree.map(lambda leaf: leaf.T, cache)

        def step(self, token, cache):
            logits, cache = super().step(token, jax.tree.map(lambda leaf: leaf.T, cache))
            return logits, jax.tree.map(lambda leaf: leaf.T, cache)

        def take(self, cache, rows):
            return jax.tree.map(lambda leaf: leaf[..., rows], cache)

    params = random_bound(VOCABULARY, positions=128)
    own, usual = (
        jfsm.generate(p, None, [1, 2], num_samples=5, key=KEYS[0], max_tokens=4)
        for p in (BatchLast(params, "batch last"), params)
    )
    assert (batch_sizes, own.lengths.shape, own.text) == ([1], (5,), usual.text)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_the_key_of_one_row_does_not_change_another(impl):
    params = Script(np.zeros((1, 1, 4), np.float32), vocabulary_of(*"abcd", eos=0))
    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    one, other = (
        jfsm.generate(params, None, [[0], [0]], key=keys[np.array(rows)], max_tokens=20).text
        for rows in ([0, 2], [1, 2])
    )
    assert one[0] != other[0]
    assert one[1] == other[1]
