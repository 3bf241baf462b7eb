"""Without `max_tokens`, a row with a constraint goes on until it ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm import Finish, processors
from jfsm.decode import running
from tests.decode.passes import assert_same, model
from tests.decode.toys import Wrapped, constant, random_bound, tiny_llama, vocabulary_of

KEY = jax.random.key(0)
DIGITS = constant(vocabulary_of(*"0123456789"), [0] * 10 + [-9])
FSM = [jfsm.regex("[0-9]{3}"), jfsm.regex("[0-9]{300}"), jfsm.regex("[0-9]{5}")]
PROMPTS = ["a", "bcd", "ef"]
SAMPLING = {
    "key": KEY,
    "num_samples": 2,
    "top_logprobs": 2,
    "processors": [processors.frequency_penalty(0.1)],
}


@pytest.mark.slow
def test_a_json_answer_of_a_thousand_tokens_is_whole():
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 510, "maxItems": 510}
    out = jfsm.generate(tiny_llama(), jfsm.json_schema(schema), "Numbers:")
    assert len(out.parse(schema)) == 510
    assert out.lengths > 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (False, {"draft_tokens": 2}),
        (False, {"batch_size": 3}),
        (True, {}),
    ],
)
def test_the_rows_are_those_of_a_call_with_room_for_all(wrap, options):
    params = Wrapped(tiny_llama()) if wrap else tiny_llama()
    found = jfsm.generate(params, FSM, PROMPTS, **SAMPLING, **options)
    assert_same(found, jfsm.generate(tiny_llama(), FSM, PROMPTS, max_tokens=384, **SAMPLING))
    ratios = jfsm.score(params, FSM, PROMPTS, found).logprobs - found.logprobs
    np.testing.assert_allclose(ratios, 0, atol=1e-4)


def test_only_the_rows_that_need_it_get_a_longer_loop(monkeypatch):
    plans, run = [], running.run
    monkeypatch.setattr(
        running, "run", lambda call, plan, *rest: plans.append(plan) or run(call, plan, *rest)
    )
    assert jfsm.generate(DIGITS, FSM, [[0]] * 3).tokens.shape == (3, 384)
    assert [(plan.rows, plan.sizes.capacity) for plan in plans] == [(3, 256), (1, 1024)]
    assert jfsm.generate(DIGITS, FSM[::2], [[0]] * 2).tokens.shape == (2, 256)


def test_where_a_row_is_cut():
    endless = jfsm.regex("[0-9]+")
    assert jfsm.generate(DIGITS, [endless, None], [[0]] * 2).lengths.tolist() == [4096, 256]
    assert jfsm.generate(DIGITS, endless, [0], close_in_budget=True).lengths == 256
    assert jax.jit(lambda: jfsm.generate(DIGITS, endless, [0]))().lengths == 256
    assert jfsm.generate(DIGITS, endless, [0], max_tokens=300).lengths == 300


def test_each_row_may_fill_what_its_own_prompt_leaves_of_the_context():
    table = jnp.zeros((11, 11)).at[:, 10].set(-9)
    params = jfsm.bind(
        lambda table, ids: table[ids] + jnp.zeros((40, 1))[None, : ids.shape[1]],
        table,
        DIGITS.vocabulary,
        context_length=40,
    )
    for options, lengths in [({}, [39, 2]), ({"max_tokens": [30, 2]}, [30, 2])]:
        out = jfsm.generate(params, jfsm.regex("[0-9]+"), [[0], [0] * 38], **options)
        assert (out.lengths.tolist(), set(out.finish_reason.tolist())) == (lengths, {Finish.LENGTH})
    with pytest.raises(jfsm.LimitError, match="38 tokens plus max_tokens=3 are past"):
        jfsm.generate(params, None, [[0], [0] * 38], max_tokens=[30, 3])


def test_a_short_context_needs_no_max_tokens_and_is_scored():
    params, fsm, prompts = model("gpt2"), jfsm.regex("[0-9]{3}"), ["One", "and a longer one"]
    out = jfsm.generate(params, fsm, prompts)
    np.testing.assert_allclose(jfsm.score(params, fsm, prompts, out).logprobs, out.logprobs, atol=1e-4)


@pytest.mark.slow
def test_streams_batches_and_contexts_hold_the_whole_answer():
    params = tiny_llama()
    expected = jfsm.generate(params, FSM, PROMPTS, max_tokens=384)
    stream = jfsm.stream(params, FSM, PROMPTS, chunk_tokens=64, keep_context=True)
    assert ["".join(pieces) for pieces in zip(*stream, strict=True)] == expected.text
    batches = list(jfsm.generate_batches(params, FSM, PROMPTS, batch_size=1, progress=False))
    assert [(each.text[0], each.tokens.shape[1]) for each in batches] == list(
        zip(expected.text, (256, 384, 256), strict=True)
    )
    whole = [f"{prompt}{text}?" for prompt, text in zip(PROMPTS, expected.text, strict=True)]
    assert_same(
        jfsm.generate(params, None, ["?"] * 3, context=stream.generation.context, max_tokens=4),
        jfsm.generate(params, None, whole, max_tokens=4),
    )


def test_a_context_bounds_the_row():
    params = random_bound(vocabulary_of("a", "b"))
    context = jfsm.prefill(params, [0, 1], max_len=12)
    out = jfsm.generate(params, jfsm.regex("a{30}"), [1], context=context)
    assert (out.lengths, out.finish_reason) == (9, Finish.LENGTH)


@pytest.mark.slow
def test_searches_go_on_too():
    fsm = jfsm.regex("[12]{300}")
    assert [len(text) for text in jfsm.beam_search(DIGITS, fsm, [0], num_beams=2).text] == [300] * 2
    assert jfsm.smc(DIGITS, fsm, [0], num_particles=2, key=KEY).matched.all()


@pytest.mark.slow
@pytest.mark.parametrize("traced", [False, True])
def test_rows_that_fit_the_context_only_one_by_one_are_written_and_scored(traced):
    params, fsm, prompts = model("gpt2"), jfsm.regex("[0-9]{100}"), [[50] * 5, [60] * 100]
    out = jfsm.generate(params, fsm, prompts, max_tokens=[100, 10])
    assert (out.tokens.shape, out.lengths[1]) == ((2, 100), 10)
    assert jfsm.generate(params, jfsm.regex("a"), prompts, max_tokens=[100, 10]).tokens.shape == (2, 100)

    def scored(params, out):
        logprobs = jfsm.score(params, fsm, prompts, out).logprobs
        return logprobs.sum(), logprobs

    gradient = jax.grad(scored, has_aux=True)
    slopes, logprobs = (jax.jit(gradient) if traced else gradient)(params, out)
    np.testing.assert_allclose(logprobs, out.logprobs, atol=1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))


@pytest.mark.slow
def test_a_long_prompt_does_not_cut_its_neighbours_beams():
    beams = jfsm.beam_search(model("gpt2"), jfsm.regex("[01]{60}|a"), [[50] * 5, [60] * 100], num_beams=3)
    assert sorted(map(len, beams.text[0])) == [1, 60, 60]
