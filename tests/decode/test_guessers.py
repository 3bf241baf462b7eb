"""Where guesses come from. Each test counts the passes that one source saves."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm import processors
from jfsm.decode import running
from jfsm.decode.engine.guesser import Guesser, Proposals
from jfsm.decode.inputs import memory, plan, tuning
from jfsm.decode.inputs.call import read_call
from tests.decode.passes import assert_same, model
from tests.decode.test_drafts import random_call
from tests.decode.toys import TEXT, Wrapped, random_bound, tiny_llama, vocabulary_of

LETTERS = vocabulary_of(*"abcdefgh")
KEY = jax.random.key(0)


def look_up(table, ids):
    return table[ids]


def following(vocabulary, successors):
    """After id n, the model picks `successors[n]`."""
    return jfsm.bind(look_up, 30 * jnp.eye(len(vocabulary))[np.array(successors)], vocabulary)


COUNTING = following(LETTERS, [1, 2, 3, 4, 5, 6, 7, 0, 0])


def test_text_is_guessed_from_the_prompt_and_from_the_rows_own_output():
    copied, alone = (
        jfsm.generate(COUNTING, None, prompt, max_tokens=17, draft_tokens=7)
        for prompt in ([*range(8), 0], [0])
    )
    assert copied.text == alone.text == "bcdefghabcdefghab"
    assert copied.steps == 3
    assert 8 <= alone.steps <= 10  # It has to write the letters once before it can guess them.


def test_a_word_of_the_prompt_is_guessed_however_it_was_tokenised():
    vocabulary = vocabulary_of(*'"Lisbon', " Lisbon", " Madrid")
    params = following(vocabulary, [1, 2, 3, 4, 5, 6, 9, 0, 0, 0])
    out = [
        jfsm.generate(params, None, [city, 0], max_tokens=8, draft_tokens=7, heal=False) for city in (7, 8)
    ]
    assert [(each.text, each.steps) for each in out] == [("Lisbon", 2), ("Lisbon", 7)]


@pytest.mark.slow
def test_a_row_learns_from_the_rows_before_it_in_any_batch_but_not_from_the_last_call():
    for _ in range(2):
        batches = jfsm.generate_batches(
            COUNTING, None, [[0]] * 40, max_tokens=7, draft_tokens=7, batch_size=1
        )
        assert [int(each.steps[0]) for each in batches] == [7] + [2] * 39


@pytest.mark.slow
def test_a_tree_takes_fewer_passes_than_a_chain(monkeypatch):
    def run():
        fsm, options = jfsm.regex("[a-e]+"), {"max_tokens": 200, "processors": [processors.min_tokens(200)]}
        return jfsm.generate(tiny_llama(), fsm, [70], draft_tokens=7, temperature=9, key=KEY, **options)

    tree, drafting = run(), tuning.drafting
    monkeypatch.setattr(tuning, "drafting", lambda *given: drafting(*given)._replace(is_tree=False))
    chain = run()
    assert_same(tree, chain)
    assert tree.steps < 0.95 * chain.steps


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Adding(Guesser):
    """Guesses the last id plus `step`, and claims a chance for it."""

    step: int
    claim: float
    kinds = 1

    def propose(self, memory, own, request, question):
        token = (question.node.recent[:, -1:] + self.step) % 8
        return Proposals(token, 0 * token, jnp.full(token.shape, self.claim)), own


def test_a_guesser_is_trusted_by_how_it_has_fared_and_not_by_its_claims(monkeypatch):
    monkeypatch.setattr(plan, "guessers_for", lambda _: (Adding(3, 0.99), Adding(1, 0.01)))
    out = jfsm.generate(COUNTING, None, [0], max_tokens=57, draft_tokens=7)
    assert out.text == ("bcdefgha" * 8)[:57]
    assert 8 < out.steps <= 12


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A prompt ends in")
@pytest.mark.parametrize(
    ("name", "small", "kind", "options"),
    [
        ("gpt2", "qwen3_5", "greedy", {"draft_tokens": 6}),
        ("gemma3-text", "gemma3-text", "everything", {"batch_size": 3, "draft_tokens": 3}),
    ],
)
def test_a_draft_model_gives_the_tokens_of_plain_decoding(name, small, kind, options):
    """A model that guesses for itself, with the same mask and random numbers, is nearly always right."""
    params, passes = model(name), np.zeros(2)
    for seed in range(8):
        fsm, prompts, shared = random_call(np.random.default_rng(seed), params, kind)
        plain = jfsm.generate(params, fsm, prompts, draft_tokens=0, **shared)
        found = jfsm.generate(params, fsm, prompts, draft_model=model(small), **shared, **options)
        assert_same(found, plain)
        passes += (found.steps - 1).sum(), np.ceil((plain.steps - 1) / 4).sum()
    assert passes[1] > 50
    assert small != name or passes[0] <= 1.05 * passes[1]


@pytest.mark.slow
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_draft_model_reads_the_context_too(is_traced):
    params, ids = model("gemma3-text"), np.arange(60, 66).reshape(2, 3)
    context = jfsm.prefill(params, list(range(90, 110)), max_len=64)

    def run(params, small, ids, **options):
        return jfsm.generate(
            params, None, ids, context=context, max_tokens=13, key=KEY, draft_model=small, **options
        )

    guessing = functools.partial(run, draft_tokens=3)
    found = (jax.jit(guessing) if is_traced else guessing)(params, params, ids)
    assert_same(found, run(params, None, ids, draft_tokens=0))
    assert found.steps.tolist() == [4, 4]


@pytest.mark.slow
def test_a_draft_model_follows_rows_that_outgrow_their_first_loop():
    params, fsm = tiny_llama(), jfsm.regex("[a-z]{300}")
    found = jfsm.generate(params, fsm, [5], key=KEY, draft_model=params)
    assert_same(found, jfsm.generate(params, fsm, [5], key=KEY, draft_tokens=0))
    assert found.steps <= 78


@pytest.mark.slow
def test_a_row_may_outgrow_the_draft_models_context():
    call, options = (model("gemma3-text"), jfsm.regex("[a-z]+"), [[70] * 120, [71] * 140]), {"max_tokens": 20}
    found = jfsm.generate(*call, draft_model=model("gpt2"), **options)
    assert_same(found, jfsm.generate(*call, draft_tokens=0, **options))


@pytest.mark.slow
def test_a_bound_function_can_guess():
    params = random_bound(LETTERS)
    call, options = (params, jfsm.regex("[a-h]{13}"), [[0], [1, 2]]), {"max_tokens": 13, "key": KEY}
    found = jfsm.generate(*call, draft_model=params, **options)
    assert_same(found, jfsm.generate(*call, draft_tokens=0, **options))
    assert found.steps.tolist() == [4, 4]


@pytest.mark.slow
def test_a_bound_function_that_guesses_gets_no_more_positions_than_the_call_needs():
    params, options = tiny_llama(), {"max_tokens": 9, "key": KEY}
    found = jfsm.generate(params, None, [1, 2], draft_model=random_bound(TEXT, positions=11), **options)
    assert_same(found, jfsm.generate(params, None, [1, 2], draft_tokens=0, **options))


@pytest.mark.parametrize(
    ("params", "small", "message"),
    [
        (COUNTING, random_bound(vocabulary_of(*"abcdefgX")), "`draft_model` has another vocabulary"),
        (COUNTING, Wrapped(COUNTING), "`draft_model` lacks one of `new_cache`"),
        (Wrapped(COUNTING), COUNTING, "`params` lacks one of `new_cache`"),
        (COUNTING, "a name", "`draft_model` is a str without vocabulary"),
    ],
)
def test_a_draft_model_that_cannot_serve_is_refused(params, small, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.generate(params, None, [0], draft_model=small)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "rows", "options"),
    [
        (tuning._CPU, 16, {"keep_context": True}),
        (tuning._ACCELERATOR, 8, {"num_samples": 8}),
    ],
)
def test_the_last_rows_of_a_large_batch_guess(monkeypatch, device, rows, options):
    monkeypatch.setattr(tuning, "_device", lambda: device)
    monkeypatch.setattr(tuning, "_is_large", lambda _: True)
    params, is_long = model("gemma3-text"), np.arange(rows) % 8 == 5
    fsm = jfsm.stack([jfsm.regex(f"([a-c]-xyz){{{n}}}") for n in (1, 12)], params)[is_long.astype(int)]
    prompts = [[*range(100, 170), *[60 + row] * (20 + row)] for row in range(rows)]

    def run(params, fsm, **more):
        return jfsm.generate(params, fsm, prompts, key=KEY, max_tokens=64, **options, **more)

    plain = run(params, fsm, draft_tokens=0)
    found = (jax.jit(run) if device is tuning._ACCELERATOR else run)(params, fsm)
    assert_same(found, plain)
    assert (found.steps[is_long] < 40).all()
    if "keep_context" in options:
        more = (
            jfsm.generate(params, None, [[9]] * rows, context=x.context, max_tokens=3) for x in (found, plain)
        )
        assert_same(*more)


def test_the_last_rows_stay_in_the_batch_if_their_copies_would_not_fit(monkeypatch):
    monkeypatch.setattr(tuning, "_is_large", lambda _: True)
    call = read_call(tiny_llama(), None, [[n] * 900 for n in range(16)], {"max_tokens": 200})
    window = np.arange(16)
    roomy = plan.planned(call, window, 200, 16, None)
    monkeypatch.setattr(memory, "device_bytes", lambda: memory.needed_bytes(call.model, roomy) - 1)
    assert roomy.tail is not None
    assert running.checked_plan(call, window, 200, 16).tail is None
