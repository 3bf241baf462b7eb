import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import jfsm
from jfsm.models.loading import random_model
from tests.decode.toys import TEXT, Wrapped, byte_tokenizer, random_bound, tiny_llama

KEY = jax.random.key(0)
# Like Qwen3's, it drops the thinking of the turns before the last question.
TEMPLATE = (
    "{% set last = messages | map(attribute='role') | list | reverse | list %}"
    "{% for message in messages %}{{ message.role[0] }}:"
    "{{ message.content.split('|')[-1] if loop.revindex0 > last.index('user') else message.content }};"
    "{% endfor %}a:"
)
THOUGHT, DIGITS, WORD = jfsm.regex(r"[x-z]{3}\|[0-9]{1,4}"), jfsm.regex("[0-9]{2,6}"), jfsm.regex("[c-f ]{4}")


@functools.cache
def chat_model():
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<eos>")
    tokenizer.chat_template = TEMPLATE
    vocabulary = jfsm.Vocabulary.from_tokenizer(tokenizer)
    fields = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return random_model({"model_type": "llama", "vocab_size": len(vocabulary), **fields}, vocabulary, KEY)


def converse(params, question, steps, seed):
    """Each step is a constraint, its options, and the role of the message that follows it."""
    chat, turns = [{"role": "user", "content": question}], []
    for number, (fsm, options, role) in enumerate(steps):
        out = jfsm.generate(
            params, fsm, chat, key=jax.random.key(10 * seed + number), max_tokens=8, **options
        )
        turns.append((fsm, list(chat), out))
        chat += [{"role": "assistant", "content": out.text}, {"role": role, "content": f"r{number}"}]
    return turns


@pytest.fixture(scope="module")
def episodes():
    """The first has two passes, since a question drops its thinking. The others have one each."""
    exact = jfsm.regex(
        r"[x-z]{3}\|[0-9]{4}"
    )  # It needs no end-of-text id, which the template would not write.
    steps = [
        [(exact, {"temperature": 0.6}, "tool"), (exact, {"top_k": 2}, "user"), (THOUGHT, {}, "user")],
        [(None, {"stop_at": ["a", "b"], "top_p": 0.5}, "user")],
        [(WORD, {"processors": [jfsm.processors.repetition_penalty(2.0)]}, "tool"), (DIGITS, {}, "tool")],
    ]
    return [converse(chat_model(), "Why?" * (n + 1), own, n) for n, own in enumerate(steps)]


def sequence(out):
    return [*out.prompt_tokens[out.prompt_mask].tolist(), *out.tokens[: out.lengths].tolist()]


def assert_as_sampled(scores, row, generations):
    tokens, mask, turn, logprobs, raw, sampled = (
        np.asarray(getattr(scores, name))[row]
        for name in ("tokens", "mask", "turn", "logprobs", "model_logprobs", "sampled_logprobs")
    )
    assert mask.tolist() == (turn >= 0).tolist()
    assert turn.max() == len(generations) - 1
    assert not logprobs[~mask].any()
    for number, out in enumerate(generations):
        own, written = turn == number, slice(int(out.lengths))
        end = np.flatnonzero(own)[-1] + 1
        assert tokens[end - len(sequence(out)) : end].tolist() == sequence(out)
        np.testing.assert_allclose(logprobs[own], out.logprobs[written], atol=1e-4)
        np.testing.assert_allclose(raw[own], out.model_logprobs[written], atol=1e-4)
        np.testing.assert_array_equal(sampled[own], out.logprobs[written])


def test_each_token_scores_as_its_turn_sampled_it(episodes):
    params = chat_model()
    scores = jfsm.score_turns(params, episodes)
    for row, turns in enumerate(episodes):
        assert_as_sampled(scores, row, [out for _, _, out in turns])
    sizes = [[len(sequence(out)) for _, _, out in turns] for turns in episodes]
    assert scores.lengths.tolist() == [sizes[0][1] + sizes[0][2], sizes[1][0], sizes[2][1]]
    alone = jfsm.score(params, *episodes[2][1])
    for name in "entropy", "allowed_mass":
        found = getattr(scores, name)[2][scores.turn[2] == 1]
        np.testing.assert_allclose(found, getattr(alone, name)[: alone.lengths], atol=1e-4)


@pytest.mark.slow
def test_the_gradient_is_the_sum_of_the_turns_gradients(episodes):
    def total(scores):
        return scores.logprobs.sum() + 0.5 * scores.entropy.sum()

    params = chat_model()
    whole = jax.jit(jax.grad(lambda params, packed: total(jfsm.score_turns(params, packed))))
    found = whole(params, jfsm.pack_turns(params, episodes[0]))
    each = [
        jax.grad(lambda params, turn=turn: total(jfsm.score(params, *turn)))(params) for turn in episodes[0]
    ]
    jax.tree.map(
        lambda a, *b: np.testing.assert_allclose(a, sum(b), atol=1e-4, equal_nan=False), found, *each
    )


@pytest.fixture(scope="module")
def in_step():
    """Three turns of 9 rows. Rows 1 and 2 start afresh in the second, and row 2 again in the third."""
    params, table = tiny_llama(), jfsm.stack([DIGITS, WORD, None], tiny_llama())
    turns, texts = [], [[40 + row] * (1 + row % 4) for row in range(9)]
    for number, rewritten in enumerate([{1, 2}, {2}, set()]):
        fsm, key = table[(np.arange(9) + number) % 3], jax.random.key(number)
        out = jfsm.generate(params, fsm, texts, key=key, max_tokens=6, temperature=0.5 + number / 4)
        turns.append((fsm, None, out))
        texts = [[7] * (row in rewritten) + sequence(out[row]) + [9, 220] for row in range(9)]
    assert turns[1][2].healed.any()
    return turns


NUM_TURNS = np.array([3, 3, 3, 1, 2, 0, 3, 2, 1])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["eager", "jit", "stepwise"])
def test_rows_of_a_batch_are_episodes_with_their_own_number_of_turns(in_step, how):
    score = jax.jit(jfsm.score_turns) if how == "jit" else jfsm.score_turns
    scores = score(Wrapped(tiny_llama()) if how == "stepwise" else tiny_llama(), in_step, num_turns=NUM_TURNS)
    for row, count in enumerate(NUM_TURNS):
        assert_as_sampled(scores, row, [out[row] for _, _, out in in_step[:count]])
    sizes = np.array([[len(sequence(out[row])) for _, _, out in in_step] for row in range(9)])
    expected = [sizes[0, 2], sizes[1, 0] + sizes[1, 2], sizes[2].sum(), sizes[3, 0], sizes[4, 1], 0]
    assert scores.lengths.tolist()[:6] == expected


@pytest.mark.slow
def test_traced_turns_have_the_gradient_of_packed_ones(in_step):
    def loss(params, turns, num_turns=None):
        return jfsm.score_turns(params, turns, num_turns=num_turns).logprobs.sum()

    gradient, params = jax.jit(jax.grad(loss)), tiny_llama()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, equal_nan=False),
        gradient(params, in_step, NUM_TURNS),
        gradient(params, jfsm.pack_turns(params, in_step, num_turns=NUM_TURNS)),
    )


@pytest.mark.slow
def test_episodes_that_begin_alike_read_that_once_and_follow_contexts():
    params, prompts = tiny_llama(), ["one two " * 8 + "A", "one two " * 8 + "B:"]
    first = jfsm.generate(params, DIGITS, prompts, key=KEY, num_samples=3, max_tokens=6, keep_context=True)
    results = ["=" * (1 + row) for row in range(6)]
    second = jfsm.generate(params, WORD, results, key=KEY, max_tokens=6, context=first.context)
    packed = jfsm.pack_turns(params, [(DIGITS, prompts, first), (WORD, results, second)])
    assert packed._levels
    assert packed._passes.rest.tokens.shape == (1, 6, 16)
    scores = jfsm.score_turns(params, packed)
    for row in range(6):
        assert_as_sampled(scores, divmod(row, 3), [first[divmod(row, 3)], second[row]])


@pytest.mark.slow
def test_batches_of_other_sizes_share_a_program(in_step):
    def shapes(counts):
        episodes = [
            [(WORD, None, out[row]) for _, _, out in in_step[:n]]
            for row, n in zip([0, 3, 6] * 3, counts, strict=True)
        ]
        packed = jfsm.pack_turns(tiny_llama(), episodes)
        return jax.tree.structure(packed), [np.shape(leaf) for leaf in jax.tree.leaves(packed)]

    assert shapes([3, 3, 3, 3, 3, 3, 3, 3, 3]) == shapes([3, 3, 3, 2, 1, 2, 1, 2, 3])


def test_tables_share_a_request_and_the_order_of_episodes_is_nothing_to_the_program(episodes):
    params, (plain, penalised) = chat_model(), (episodes[2][1], episodes[2][0])
    compiled = [
        (jfsm.compile(fsm, params), *turn[1:]) for fsm, turn in [(DIGITS, plain), (THOUGHT, episodes[0][2])]
    ]
    batch = [[compiled[0]], [compiled[1]], [penalised]]
    packed = jfsm.pack_turns(params, batch)
    assert len(packed._turns) == 2
    assert jax.tree.structure(packed) == jax.tree.structure(jfsm.pack_turns(params, batch[::-1]))
    assert_as_sampled(jfsm.score_turns(params, packed), 1, [episodes[0][2][2]])


@pytest.mark.slow
def test_an_option_replaces_that_of_every_turn_and_any_model_will_do():
    params = random_bound(TEXT, positions=12)
    first = jfsm.generate(params, None, [1, 2], key=KEY, max_tokens=3, temperature=0.3)
    second = jfsm.generate(params, None, [*sequence(first), 4, 5], key=KEY, max_tokens=5, top_k=2)
    turns = [(None, [1, 2], first), (None, None, second)]
    assert_as_sampled(jfsm.score_turns(params, turns), ..., [first, second])
    plain = jfsm.score_turns(params, turns, temperature=1.0, top_k=len(TEXT))
    np.testing.assert_allclose(plain.logprobs, plain.model_logprobs, atol=1e-5)


def test_a_turn_that_breaks_its_constraint_harms_no_other(episodes):
    first, (_, chat, out) = episodes[2]
    scores = jfsm.score_turns(chat_model(), [first, (WORD, chat, out)])
    assert (scores.logprobs[scores.turn == 1] == -jnp.inf).all()
    np.testing.assert_allclose(scores.logprobs[scores.turn == 0], first[2].logprobs[:4], atol=1e-4)


@pytest.mark.slow
def test_bad_input(episodes, in_step):
    params, (fsm, chat, out) = chat_model(), episodes[0][0]
    packed, lost = jfsm.pack_turns(params, episodes[1]), dataclasses.replace(out, prompt_tokens=None)
    for model, turns, options, message in [
        (params, [], {}, "one or more turns"),
        (params, (fsm, chat, out), {}, "one or more turns"),
        (params, [(fsm, out, chat)], {}, r"`turns` must be .* `\(fsm, prompt, generation\)`"),
        (params, [episodes[0], []], {}, "Episode 1 must be"),
        (params, [(chat, fsm, out)], {}, "Turn 0: `prompt` must be"),
        (params, [episodes[1], [(fsm, episodes[0][1][1], out)]], {}, r"Turn 0 of episode 1: .*list\(chat\)"),
        (params, [(fsm, sequence(out), out)], {}, "Turn 0: Its prompt is not the one"),
        (params, [(fsm, None, lost)], {}, "lost its `prompt_tokens`"),
        (params, [([fsm, fsm], chat, out), (fsm, chat, out)], {}, "2 constraints for 1 prompts"),
        (params, episodes, {"num_turns": [1, 2, 1]}, "`num_turns` is 2 for episode 1"),
        (params, episodes, {"num_turns": 1}, "an integer for each episode"),
        (params, episodes, {"temperature": [1.0] * 3}, "one value"),
        (params, episodes, {"max_tokens": 3}, "sampled with"),
        (params, packed, {"top_k": 3}, "`top_k` to `pack_turns`"),
        (Wrapped(params), packed, {}, "another kind of model"),
        (
            tiny_llama(),
            [in_step[0], (None, None, in_step[1][2][:2])],
            {},
            "Turn 1: Its Generation has 2 rows",
        ),
    ]:
        with pytest.raises(jfsm.Error, match=message):
            jfsm.score_turns(model, turns, **options)
