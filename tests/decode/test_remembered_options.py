"""`score` with no options gives a generation's own log-probabilities."""

import dataclasses
import functools
import operator
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import jfsm
from jfsm import processors
from jfsm.decode.inputs import remembered
from tests.decode.toys import byte_tokenizer, constant, random_bound, vocabulary_of

KEY = jax.random.key(0)
PARAMS = random_bound(vocabulary_of(*"ab: ", " a", " b", "ab", ": "))
FSM = jfsm.regex("[ab]{2,}:")
PROMPTS = np.array([[0, 1, 3], [1, 0, 2], [3, 3, 3]])  # The first and the last are healed.
OPTIONS = {
    "temperature": np.array([0.6, 1.5, 0.9]),
    "top_k": 3,
    "top_p": 0.9,
    "min_p": 0.05,
    "processors": [processors.repetition_penalty(1.5), processors.logit_bias({1: 1.0})],
    "think_until": ": ",
    "think_tokens": 2,
    "stop_at": "bb",
    "close_in_budget": True,
}


@functools.cache
def rollouts():
    return jfsm.generate(PARAMS, FSM, PROMPTS, key=KEY, num_samples=4, max_tokens=7, **OPTIONS)


def assert_as_sampled(scores, out):
    assert np.asarray(out.lengths).all()
    np.testing.assert_allclose(scores.logprobs, out.logprobs, atol=1e-5)
    np.testing.assert_allclose(scores.model_logprobs, out.model_logprobs, atol=1e-5)


@pytest.mark.slow
def test_the_options_follow_the_rows():
    out, table = rollouts(), jfsm.compile(FSM, PARAMS)
    assert out.healed[:, 0].tolist() == [True, False, True]
    assert_as_sampled(jfsm.score(PARAMS, FSM, PROMPTS, out), out)
    flat = jax.tree.map(lambda leaf: leaf.reshape(12, *leaf.shape[2:])[::-2], out)
    score = jax.jit(jfsm.score)
    assert_as_sampled(score(PARAMS, table, PROMPTS.repeat(4, axis=0)[::-2], flat), flat)
    one = jax.tree.map(operator.itemgetter((2, 1)), out)
    assert_as_sampled(jfsm.score(PARAMS, FSM, PROMPTS[2], one), one)


@pytest.mark.slow
def test_the_prompt_may_be_given_as_the_model_read_it():
    out = rollouts()
    tokens, mask = out.prompt_tokens[:, 0], out.prompt_mask[:, 0]
    assert_as_sampled(jfsm.score(PARAMS, FSM, tokens, out, prompt_mask=mask), out)
    assert_as_sampled(jfsm.score(PARAMS, FSM, out.prompt_tokens, out), out)


@pytest.mark.slow
def test_generations_of_any_prompts_join_once_they_drop_them():
    prompts = [[0, 3], [1] * 20]
    each = [
        jfsm.generate(PARAMS, FSM, [prompt], key=KEY, max_tokens=3, temperature=0.5) for prompt in prompts
    ]
    each = [dataclasses.replace(out, prompt_tokens=None, prompt_mask=None) for out in each]
    joined = jax.tree.map(lambda *rows: jnp.concatenate(rows), *each)
    assert joined.text == each[0].text + each[1].text
    assert_as_sampled(jfsm.score(PARAMS, FSM, prompts, joined), joined)


def test_an_option_in_the_call_replaces_the_stored_one():
    out = jfsm.generate(
        PARAMS,
        None,
        [0, 1],
        key=KEY,
        max_tokens=4,
        temperature=0.5,
        top_p=0.6,
        processors=OPTIONS["processors"],
    )
    assert not np.allclose(out.logprobs, out.model_logprobs, atol=0.01)
    raw = jfsm.score(PARAMS, None, [0, 1], out, temperature=1, top_p=1, processors=[])
    np.testing.assert_allclose(raw.logprobs, out.model_logprobs, atol=1e-5)


def test_a_sampled_token_passes_the_filters_whatever_the_logits_have_become():
    vocabulary = vocabulary_of(*"abc")
    before, after = constant(vocabulary, [9, 0, 0, 0]), constant(vocabulary, [0, 5, 1, 1])
    out = jfsm.generate(before, None, [0], key=KEY, max_tokens=1, top_k=1, top_p=0.5, min_p=0.5)
    np.testing.assert_allclose(jfsm.score(after, None, [0], out).logprobs, [-np.logaddexp(0, 5)], rtol=1e-6)


@pytest.mark.slow
def test_a_context_is_remembered():
    context, prompts = jfsm.prefill(PARAMS, [[0, 1], [1, 3], [0, 0]], max_len=16), [[1, 3], [], [2]]
    out = jfsm.generate(PARAMS, FSM, prompts, context=context, max_tokens=3)
    assert out.healed.tolist() == [True, True, False]
    own = {"input_ids": [[1, 3], [0, 0], [0, 2]], "attention_mask": [[1, 1], [0, 0], [0, 1]]}
    for given in (own, [[0, 1, 1, 3], [1, 3], [0, 0, 2]]):
        assert_as_sampled(jax.jit(functools.partial(jfsm.score, PARAMS, FSM, given))(out), out)
    assert_as_sampled(jfsm.score(PARAMS, FSM, prompts, out), out)
    assert_as_sampled(jfsm.score(PARAMS, FSM, prompts, out, context=context), out)


def test_chat_options_are_remembered():
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<eos>")
    tokenizer.chat_template = "{{ style | join if lock }}{{ messages[0].content }}:"
    params, chat = (
        random_bound(jfsm.Vocabulary.from_tokenizer(tokenizer)),
        [{"role": "user", "content": "Hi"}],
    )
    options = {"style": ["short"], "lock": threading.Lock()}  # which cannot be copied
    out = jfsm.generate(params, None, chat, chat_options=options, max_tokens=3)
    options["style"].clear()
    assert_as_sampled(jfsm.score(params, None, chat, out), out)
    assert_as_sampled(jfsm.score(params, None, "shortHi:", out), out)


@pytest.mark.slow
def test_what_cannot_be_used_again_is_named(monkeypatch):
    out = rollouts()
    with pytest.raises(jfsm.Error, match="was healed"):
        jfsm.score(PARAMS, FSM, PROMPTS, out, heal=False)
    generate = functools.partial(jfsm.generate, PARAMS, None, [0, 1], max_tokens=2)
    each = [generate(processors=[processors.presence_penalty(penalty)]) for penalty in (1.0, 2.0)]
    mixed = jax.tree.map(lambda *rows: jnp.stack(rows), *each)
    with pytest.raises(jfsm.Error, match="different `processors`"):
        jfsm.score(PARAMS, None, [0, 1], mixed)
    assert np.isneginf(jax.jit(lambda out: jfsm.score(PARAMS, None, [0, 1], out))(mixed).logprobs[:, 0]).all()
    monkeypatch.setattr(remembered, "_MOST_PROCESSOR_BYTES", 0)
    penalty = [processors.presence_penalty(1.0)]
    out = generate(processors=penalty)
    with pytest.raises(jfsm.LimitError, match="Pass them again"):
        jfsm.score(PARAMS, None, [0, 1], out)
    assert_as_sampled(jfsm.score(PARAMS, None, [0, 1], out, processors=penalty), out)
