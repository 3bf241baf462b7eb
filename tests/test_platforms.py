"""The forms that only an accelerator takes, run on whatever device is here."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jfsm
from jfsm.decode.engine import cutoff
from jfsm.tokens.layouts import class_map

MODELS = Path(__file__).parents[1] / "models"


@pytest.mark.parametrize("width", [5, 2049])
def test_an_accelerators_masks_equal_indexing(width):
    random = np.random.default_rng(width)
    columns = random.random((4, width)) < np.array([0, 0.5, 0.9, 1])[:, None]
    classes = random.permuted(np.tile(np.arange(width, dtype=np.uint16), (4, 2)), axis=1)
    for shared in (class_map._by_product, class_map._by_entries):
        np.testing.assert_array_equal(jax.jit(shared)(columns, classes[0]), columns[:, classes[0]])
    for by_row in (class_map._by_selects, class_map._by_entries):
        expected = np.take_along_axis(columns, classes, axis=1)
        np.testing.assert_array_equal(jax.jit(by_row)(columns, classes), expected)


@pytest.mark.parametrize("search", [cutoff._bit_by_bit, cutoff._in_wide_rounds])
def test_a_cutoff_is_where_sorting_puts_it(search):
    def found(values, needed, count):
        rank = jax.jit(search, static_argnums=2)(values, np.float32(needed), count)
        return cutoff._float_of_rank(rank)

    random, rows = np.random.default_rng(0), np.arange(4)
    logits = random.normal(size=(4, 5000)).astype(np.float32)
    logits[:, ::2] = -np.inf
    counts = np.array([1, 40, 2000, 2500])
    np.testing.assert_array_equal(found(logits, counts, True), -np.sort(-logits)[rows, counts - 1])
    assert np.isnan(found(logits, [2501], True)).all()

    weights = random.integers(0, 3000, (4, 5000)).astype(np.float32) / 4096  # Their sums are exact.
    descending = -np.sort(-weights)
    needed = weights.sum(1) * [0, 0.1, 0.9, 1]
    last = (descending.cumsum(1) < needed[:, None]).sum(1)
    np.testing.assert_array_equal(found(weights, needed, False), descending[rows, last])


@pytest.mark.parametrize(
    ("platform", "precision", "forms"),
    [
        ("tpu", "F32_F32_F32", {"by_lanes", "_by_product", "_likeliest_at_once", "_rows_first"}),
        ("cuda", "float32", {"_by_entries", "_in_wide_rounds", "_on_gpu", "over"}),
    ],
)
def test_an_accelerators_branches_give_the_same_tokens(monkeypatch, platform, precision, forms):
    def generate():
        options = {"key": jax.random.key(0), "temperature": [0, 1], "top_k": 9, "top_p": 0.9}
        return jfsm.generate(params, fsm, ["Once", "upon a"], max_tokens=12, **options)

    params, fsm = jfsm.load(MODELS / "llama-untied"), jfsm.regex("[a-z]{3,9}[0-9]+")
    expected, taken = generate(), set()

    def as_on_platform(*arguments, default, **branches):
        branch = branches.get(platform, default)
        taken.add(getattr(branch, "func", branch).__name__)
        return branch(*arguments)

    monkeypatch.setattr(jax.lax, "platform_dependent", as_on_platform)
    with jax.default_matmul_precision(precision):  # A setting of its own keeps these traces from other tests.
        found = generate()
    assert taken >= forms
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)
