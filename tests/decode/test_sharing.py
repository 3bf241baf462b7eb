"""Rows that share a prompt's cache get what they would with one each, and what a plain model gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm import processors
from jfsm.decode import running
from jfsm.decode.inputs import memory, tuning
from jfsm.decode.inputs.call import read_call
from tests.decode.passes import assert_same, model
from tests.decode.toys import Wrapped

KEY = jax.random.key(0)
PATTERNS = ["(abc|abd)+[0-9]", "[a-z]{2,30}", "[ab]{3}xyzzy[ab]*", ""]


@pytest.fixture(autouse=True)
def sharing_always_pays(monkeypatch):
    monkeypatch.setattr(tuning, "is_worth_forking", lambda tokens, saved_rows: saved_rows > 0)
    monkeypatch.setattr(tuning, "is_worth_reading_once", lambda saved_tokens: saved_tokens > 0)


def questions(rng, documents=(0, 1, 0, 2, 1, 0)):
    """A prefix of all, a document, and a question. They are in no order, and their groups are uneven."""

    def ids(count):
        return rng.integers(40, 90, count).tolist()

    prefix, texts = ids(18), [[30 + n, *ids(length)] for n, length in enumerate((24, 19, 21))]
    return [[*prefix, *texts[n], 90 + row, *ids(rng.integers(4))] for row, n in enumerate(documents)]


def plan_of(params, prompts, **options):
    call = read_call(params, None, prompts, options)
    return running.checked_plan(call, np.arange(call.size), call.room, call.size)


def shared_caches(plan):
    return [len(level.first) for level in plan.levels if level.past.is_shared]


# Windows of 4 tokens, layers that read another's keys, recurrent layers, and learned positions.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A prompt ends in")
@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("gemma3-text", {"draft_tokens": 2}),
        ("gemma4", {}),
        ("qwen3_5", {"batch_size": 16, "num_samples": 8, "draft_tokens": 1}),
        ("gpt2", {"batch_size": 5}),
    ],
)
def test_sharing_changes_no_token_and_no_probability(name, way):
    params = model(name)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        prompts = questions(rng)
        fsm = jfsm.stack([*map(jfsm.regex, PATTERNS), None], params)[rng.integers(5, size=len(prompts))]
        options = {
            "key": jax.random.key(seed),
            "num_samples": way.get("num_samples", 3),
            "max_tokens": rng.integers(12, 25, len(prompts)),
            "stop_at": [["zz"], ["dab", "q"], [], ["zz"], ["b"], []],
            "top_k": 8,
            "heal": True,
            "close_in_budget": True,
            "processors": [processors.repetition_penalty(1.3)],
        }
        found = jfsm.generate(params, fsm, prompts, **options | way)
        assert_same(found, jfsm.generate(Wrapped(params), fsm, prompts, **options))


def test_each_level_is_stored_once():
    params, prompts = model("llama"), questions(np.random.default_rng(0))
    plan = plan_of(params, prompts, num_samples=4, max_tokens=8)
    assert shared_caches(plan) == [1, 3, 6]
    assert [level.unread.tolist() for level in plan.levels[:2]] == [[18], [25, 20, 22 + len(prompts[3]) - 41]]
    assert plan.levels[-1].past.is_shared
    refilled = plan_of(params, prompts * 4, num_samples=8, batch_size=16, max_tokens=8)
    assert (shared_caches(refilled), refilled.loop.places) == ([1], 5)


def test_a_window_of_a_refilled_run_holds_a_few_documents():
    rng = np.random.default_rng(0)
    prompts = [[*document, 50 + n] for document in rng.integers(40, 90, (12, 30)).tolist() for n in range(4)]
    call = read_call(model("llama"), None, prompts, {"batch_size": 4, "max_tokens": 4})
    assert [len(window) for window in running.windows(call)] == [16] * 3
    assert [len(level.first) for level in running.checked_plan(call, np.arange(16), 4, 16).levels] == [4]


@pytest.mark.slow
@pytest.mark.parametrize("search", ["beams", "particles"])
def test_searches_share_their_prompts(search):
    function = {
        "beams": functools.partial(jfsm.beam_search, num_beams=3),
        "particles": functools.partial(jfsm.smc, num_particles=4, key=KEY, resample_below=0.9),
    }[search]
    params, prompts = model("gemma3-text"), questions(np.random.default_rng(1))
    call = jfsm.regex("[a-d]{5,9}"), prompts
    assert_same(*(function(each, *call, max_tokens=[9, 5, 7, 9, 9, 6]) for each in (params, Wrapped(params))))


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_the_rows_of_a_context_are_shared(traced):
    params, rng = model("gemma3-text"), np.random.default_rng(2)
    texts, ids = rng.integers(40, 90, (2, 30)), rng.integers(40, 90, (4, 3))
    rows = np.array([0] if traced else [1, 0, 0, 1])
    context, options = (
        jfsm.prefill(params, texts, max_len=64)[rows],
        {"max_tokens": 6, "key": KEY, "num_samples": 2},
    )

    def generate(context):
        return jfsm.generate(params, None, ids, context=context, **options)

    whole = np.hstack([texts[np.resize(rows, 4)], ids])
    assert_same(
        (jax.jit(generate) if traced else generate)(context),
        jfsm.generate(Wrapped(params), None, whole, **options),
    )
    assert shared_caches(plan_of(params, ids, context=context, max_tokens=6)) == [1 if traced else 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3-text", "qwen3_5", "gpt2"])
def test_scores_and_their_gradients_are_those_of_whole_rows(name, monkeypatch):
    params, prompts = model(name), questions(np.random.default_rng(3))
    answers = [["abc", "de f"]] * len(prompts)

    def scored():
        def total(params):
            logprobs = jfsm.score(params, None, prompts, answers).logprobs
            return jnp.sin(logprobs).sum(), logprobs

        return jax.jit(jax.grad(total, has_aux=True))(params)

    found = scored()
    monkeypatch.setattr("jfsm.decode.scoring.scoring_levels", lambda *_: ())
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-3, rtol=1e-3), found, scored())


def test_no_row_forks_that_may_outgrow_longrope():
    params = model("phi3")
    short = params.max_forked_length
    assert shared_caches(plan_of(params, [[5] * 4], num_samples=4, max_tokens=short - 4)) == [1]
    assert shared_caches(plan_of(params, [[5] * 4], num_samples=4, max_tokens=short - 3)) == []


def test_a_refusal_counts_a_shared_prompt_once_and_names_a_batch_size_that_fits(monkeypatch):
    params, prompts = model("llama"), np.random.default_rng(0).integers(40, 90, (16, 96))
    cache = jax.eval_shape(lambda: params.new_cache(1, 1))
    slot = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache.layers))
    options = {"num_samples": 64, "max_tokens": 32, "key": KEY}
    copied = 16 * 64 * (96 + 32) * slot
    monkeypatch.setattr(memory, "device_bytes", lambda: copied * 2 // 3)
    assert shared_caches(plan_of(params, prompts, **options)) == [16]
    monkeypatch.setattr(memory, "device_bytes", lambda: copied // 3)
    with pytest.raises(jfsm.LimitError, match=r"1,024 rows at once.*`batch_size=(\d+)` would fit") as refusal:
        jfsm.generate(params, None, prompts, **options)
    size = int(refusal.value.args[0].partition("batch_size=")[2].partition("`")[0])
    assert plan_of(params, prompts, batch_size=size, **options).rows == size


@pytest.mark.slow
def test_filler_past_the_learned_positions_leaves_the_gradient_finite():
    prompts = [[50] * 70 + rest for rest in ([60] * 50, [61], [62])]
    gradient = jax.jit(jax.grad(lambda params: jfsm.score(params, None, prompts, ["ab"] * 3).logprobs.sum()))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(model("gpt2"))))


def test_the_results_of_a_refilled_run_are_no_wider_than_it_needs():
    assert plan_of(model("llama"), np.full((300, 3), 50), max_tokens=1, batch_size=8).sizes.capacity == 64
