"""The forms that only an accelerator takes, run on whatever device is here."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jfsm
from jfsm import _trees
from jfsm.decode.engine import cutoff, logit_stats, sampling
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


@pytest.mark.parametrize("rows", [4, 8, 16])  # Each has its own rounds or blocks on a GPU.
@pytest.mark.parametrize("search", [cutoff._bit_by_bit, cutoff._in_wide_rounds])
def test_a_cutoff_is_where_sorting_puts_it(search, rows):
    def found(values, needed, count):
        return jax.jit(search, static_argnums=2)(values, np.float32(needed), count)

    random, each = np.random.default_rng(0), np.arange(rows)
    logits = random.normal(size=(rows, 5000)).astype(np.float32)
    logits[:, ::2] = -np.inf
    counts = np.resize([1, 40, 2000, 2500], rows)
    np.testing.assert_array_equal(found(logits, counts, True), -np.sort(-logits)[each, counts - 1])
    assert not (logits < found(logits, np.full(rows, 2501), True)[:, None]).any()

    weights = random.integers(0, 3000, (rows, 5000)).astype(np.float32) / 4096  # Their sums are exact.
    weights[:, 0] = 1
    descending, shares = -np.sort(-weights), np.resize(np.float32([0, 0.1, 0.9, 1 - 2**-24]), rows)
    last = (descending.cumsum(1) < (shares * weights.sum(1))[:, None]).sum(1)
    np.testing.assert_array_equal(found(weights, shares, False), descending[each, last])


@pytest.mark.parametrize("rows", [3, 16])
def test_wide_rounds_find_every_bit_of_a_faint_weight_in_a_short_row(rows):
    faint = np.geomspace(2e-6, 0.9, rows, dtype=np.float32)
    weights = np.column_stack([faint / 4, np.ones_like(faint), faint, np.zeros_like(faint)])
    shares = (1 + faint / 2) / weights.sum(1)
    found = jax.jit(cutoff._in_wide_rounds, static_argnums=2)(weights, shares, False)
    np.testing.assert_array_equal(found, faint)


def test_one_pass_surveys_rows_as_several_do():
    random = np.random.default_rng(0)
    raw = np.round(random.normal(size=(8, 3100)) * 2).astype(np.float32)  # The peaks tie.
    raw[1] -= 1e4
    raw[2, 7], raw[3, 7], raw[4, -1], raw[5] = np.nan, np.inf, np.inf, -np.inf
    allowed = random.random((8, 3000)) < 0.5
    allowed[:, 7], allowed[6], allowed[7] = True, False, np.arange(3000) == 2999
    logits = np.where(allowed, raw[:, :3000], -np.inf)
    found, expected = (
        jax.jit(form)(logits, raw) for form in (logit_stats._in_one_pass, logit_stats._peak_first)
    )
    assert np.isfinite(expected.total).tolist() == [True, True, False, False, True, False, False, True]
    np.testing.assert_array_equal(found.token, logits.argmax(1))
    np.testing.assert_allclose(found[1:], expected[1:], rtol=1e-5)


def test_masked_sums_are_running_sums():
    weights = np.random.default_rng(0).integers(0, 9, (3, 70)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(sampling._masked_sums)(weights), weights.cumsum(1))


def test_a_snapshot_keeps_every_bit():
    floats = np.float32([-0.0, np.nan, 1e-42])
    tree = (
        floats,
        np.array([True, False, True]),
        np.int32([-1, 0, 2**31 - 1]),
        np.int8([1, 2, 3]),
        np.eye(3, dtype="f"),
    )
    for found, given in zip(jax.jit(_trees._through_one_array)(tree), tree, strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (given.dtype, given.shape, given.tobytes())


@pytest.mark.parametrize(
    ("platform", "precision", "forms"),
    [
        ("tpu", "F32_F32_F32", {"by_lanes", "_by_product", "_likeliest_at_once", "_rows_first"}),
        (
            "cuda",
            "float32",
            {
                "_by_entries",
                "_in_wide_rounds",
                "_on_gpu",
                "over",
                "_in_one_pass",
                "_masked_sums",
                "_through_one_array",
            },
        ),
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
    np.testing.assert_allclose(found.model_logprobs, expected.model_logprobs, atol=1e-4)
