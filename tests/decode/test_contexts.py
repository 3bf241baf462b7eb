"""Whatever has been read ahead, or in chunks, a call gives what one pass over the whole text would."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

import jfsm
from jfsm import Finish, processors
from jfsm.decode.inputs import tuning
from jfsm.decode.inputs.contexts import read_context
from jfsm.decode.model import adapt
from tests.decode.passes import assert_same, model
from tests.decode.toys import Wrapped, byte_tokenizer, random_bound, tiny_llama, vocabulary_of

PARAMS = "gemma3-text"
FSM = [jfsm.regex("(abc|abd){3}"), jfsm.regex("[a-z]{2}"), jfsm.regex("")]
OPTIONS = {"max_tokens": 10, "processors": [processors.repetition_penalty(1.5)]}
IDS = np.random.default_rng(0).integers(20, 90, 200).tolist()
LETTERS = vocabulary_of(*"abcd", "ab")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """An accelerator would read these prompts in one pass."""
    monkeypatch.setattr(tuning, "_device", lambda: tuning._CPU)


def fresh(params, fsm, prompts, **options):
    """With only `prefill` and `step`."""
    return jfsm.generate(Wrapped(params), fsm, prompts, **options)


def texts_after(prompts, out):
    return [
        row + tokens[:length].tolist()
        for row, tokens, length in zip(prompts, out.tokens, out.lengths, strict=True)
    ]


def rows_of(context):
    return [row[:length].tolist() for row, length in zip(context.tokens, context.lengths, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "max_len", "options"),
    [
        (False, 64, {"draft_tokens": 3}),
        (False, None, {"batch_size": 2}),
        (True, 64, {}),
    ],
    ids=["drafts", "refilled, and growing", "a model without cursors"],
)
def test_each_turn_equals_a_fresh_call_on_the_whole_text(wrap, max_len, options):
    params = Wrapped(model(PARAMS)) if wrap else model(PARAMS)
    context = max_len and jfsm.prefill(params, IDS[:7], max_len=max_len)
    texts = [IDS[:7] if max_len else []] * 3
    for turn, prompts in enumerate(
        [[IDS[7:9], IDS[9:20], [33]], [[], IDS[20:23], []], [[40], [41], IDS[30:35]]]
    ):
        fsm = FSM[turn:] + FSM[:turn]
        out = jfsm.generate(params, fsm, prompts, context=context, keep_context=True, **OPTIONS, **options)
        texts = [text + prompt for text, prompt in zip(texts, prompts, strict=True)]
        assert_same(out, fresh(model(PARAMS), fsm, texts, **OPTIONS))
        context, texts = out.context, texts_after(texts, out)
        assert rows_of(context) == texts


@pytest.mark.slow
def test_turns_scan_under_jit_and_a_full_context_fails_its_row():
    params, table = model(PARAMS), jfsm.stack(FSM[:2], model(PARAMS))

    @jax.jit
    def talk(params, first, turns):
        def turn(context, ids):
            out = jfsm.generate(params, table, ids, context=context, keep_context=True, max_tokens=10)
            return out.context, (out.tokens, out.lengths, out.finish_reason)

        return jax.lax.scan(turn, jfsm.prefill(params, first, max_len=30), turns)

    first, turns = np.reshape(IDS[:8], (2, 4)), np.reshape(IDS[8:24], (4, 2, 2))
    context, (_, _, reasons) = talk(params, first, turns)
    assert (reasons == Finish.ERROR).T.tolist() == [[False, False, True, True], [False] * 4]
    texts = first.tolist()
    for ids in turns.tolist():
        texts = [text + more for text, more in zip(texts, ids, strict=True)]
        texts = texts_after(texts, fresh(params, table, texts, max_tokens=10))
    assert rows_of(context)[1] == texts[1]


@pytest.mark.slow
def test_rows_are_picked_and_joined_and_samples_have_their_own():
    params, options = random_bound(LETTERS), {"key": jax.random.key(1), "max_tokens": 3}
    first = jfsm.generate(params, None, [[0, 1], [2]], num_samples=2, keep_context=True, **options)
    other = jfsm.prefill(params, [3, 3, 1], max_len=20)
    texts = [rows_of(first.context)[3], rows_of(first.context)[0], [3, 3, 1]]
    assert texts[0] == [2, *first.tokens[1, 1, : first.lengths[1, 1]].tolist()]
    out = jfsm.generate(params, None, [[1]] * 3, context=[first.context[[-1, 0]], other], **options)
    assert_same(out, jfsm.generate(params, None, [[*text, 1] for text in texts], **options))
    by_leaves = jax.tree.map(lambda *rows: jnp.concatenate(rows)[::-1], first.context[:2], first.context[2:])
    assert_same(
        *(
            jfsm.generate(params, None, [[1]] * 4, context=c, **options)
            for c in (by_leaves, first.context[::-1])
        )
    )
    assert "2 × 2 rows" in repr(first)
    with pytest.raises(jfsm.Error, match="out of range for a context of 4 rows"):
        first.context[4]


@pytest.mark.slow
def test_text_follows_a_context_in_every_function():
    params, fsm = random_bound(tiny_llama().vocabulary), jfsm.regex("[ab]{2,3}")
    context = pickle.loads(pickle.dumps(jfsm.prefill(params, "Say<mark>", max_len=24)))
    prompts, options = ["<end>a", "yes a"], {"max_tokens": 4, "heal": True}
    whole = [f"Say<mark>{prompt}" for prompt in prompts]
    expected = jfsm.generate(params, fsm, whole, **options)
    stream = jfsm.stream(params, fsm, prompts, context=context, keep_context=True, **options)
    assert ["".join(pieces) for pieces in zip(*stream, strict=True)] == expected.text
    batches = jfsm.generate_batches(
        params, fsm, prompts, context=context, keep_context=True, batch_size=1, **options
    )
    assert [row for batch in batches for row in rows_of(batch.context)] == rows_of(stream.generation.context)
    search = functools.partial(jfsm.beam_search, params, fsm, num_beams=2, **options)
    assert_same(search(prompts, context=context), search(whole))
    for function in (
        functools.partial(jfsm.score, params, fsm, generation=stream.generation, heal=True),
        functools.partial(jfsm.rank_choices, params, ["a", "bb"]),
    ):
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-4),
            function(prompts, context=context),
            function(whole),
        )


def test_a_chat_goes_on_from_what_its_context_holds():
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer("ab", "b!"), eos_token="<eos>"
    )
    tokenizer.chat_template = (
        "{% for m in messages %}<mark>{{ m.role }}:{{ m.content }}!<end>{% endfor %}"
        "{% if add_generation_prompt %}<mark>assistant:{% endif %}"
    )
    params, fsm = (
        random_bound(jfsm.Vocabulary.from_tokenizer(tokenizer), positions=99),
        jfsm.from_token_sequences,
    )
    chat, answer = [{"role": "user", "content": "1"}], tokenizer.convert_tokens_to_ids(["a", "b", "b"])
    out = jfsm.generate(params, fsm([answer], params), chat, max_tokens=3, keep_context=True)
    chat += [{"role": "assistant", "content": out.text}, {"role": "tool", "content": "2"}]
    [rest] = rows_of(
        jfsm.generate(
            params, jfsm.regex(""), chat, context=out.context, max_tokens=1, keep_context=True
        ).context
    )
    assert (
        tokenizer.decode(rest)
        == "<mark>user:1!<end><mark>assistant:abb!<end><mark>tool:2!<end><mark>assistant:"
    )
    assert rest[: out.context.lengths[0]] == rows_of(out.context)[0]
    with pytest.raises(
        jfsm.Error, match=r"must be the whole one.* writes 'tool:2!assistant:' where the context has 'user"
    ):
        jfsm.generate(params, None, chat[-1:], context=out.context, max_tokens=1)


@pytest.mark.slow
def test_long_prompts_are_read_in_chunks():
    params = model(PARAMS)
    prompts = [np.resize(IDS[row:], length) for row, length in enumerate([65, 3, 64, 257, 384])]
    expected = jax.device_get(fresh(params, None, prompts, max_tokens=2))
    for rows in np.s_[:3, 3:4, 4:]:
        assert_same(jfsm.generate(params, None, prompts[rows], max_tokens=2), expected[rows])


def test_a_full_context_is_refused():
    params = random_bound(LETTERS)
    context = jfsm.prefill(params, [0, 1, 2], max_len=8)
    assert jfsm.generate(params, jfsm.regex("a{3}"), [0, 0], context=context, max_tokens=3).text == "aaa"
    with pytest.raises(
        jfsm.LimitError, match=r"context is full: its tokens and the prompt's are 5.* max_len of 8"
    ):
        jfsm.generate(params, None, [0, 0], context=context, max_tokens=4)
    with pytest.raises(jfsm.LimitError, match="context is full"):
        jax.jit(lambda ids: jfsm.generate(params, None, ids, context=context, max_tokens=8))(np.array([0]))
    with pytest.raises(jfsm.LimitError, match="3 tokens are past max_len=2"):
        jfsm.prefill(params, [0, 1, 2], max_len=2)
    with pytest.raises(jfsm.LimitError, match="context_length of 128"):
        jfsm.prefill(model("gpt2"), [0], max_len=129)


def test_another_models_context_is_refused():
    params = random_bound(LETTERS)
    context, trained = (
        jfsm.prefill(params, [0, 1, 2], max_len=8),
        jax.tree.map(lambda leaf: leaf * 1.001, params),
    )
    others = {
        "another vocabulary": random_bound(vocabulary_of(*"vwxyz")),
        "differ in checkpoint, shape or dtype": random_bound(LETTERS, positions=9),
        "the weights differ": trained,
    }
    for cause, other in others.items():
        with pytest.raises(jfsm.Error, match=f"made by another model: .*{cause}"):
            jfsm.generate(other, None, [0], context=context, max_tokens=2)
    run = jax.jit(
        lambda params: jfsm.generate(params, None, [0], context=context, max_tokens=2).finish_reason
    )
    assert (run(params) != Finish.ERROR, run(trained)) == (True, Finish.ERROR)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_a_change_to_any_weight_is_noticed(dtype):
    table = jnp.arange(36).reshape(6, 6).astype(dtype)
    params = jfsm.bind(lambda table, ids: table[ids].astype(jnp.float32), table, LETTERS)
    context = jfsm.prefill(params, [0], max_len=4)
    changed = [table.at[place].add(1) for place in np.ndindex(table.shape)]
    changed += [table[::-1], table.T, table.at[1, :2].multiply(-1)]
    for other in changed:
        with pytest.raises(jfsm.Error, match="the weights differ"):
            jfsm.generate(
                jax.tree.map(lambda _, other=other: other, params), None, [0], context=context, max_tokens=1
            )
    assert read_context(adapt(jax.tree.map(np.asarray, params)), context) is context


def test_weights_that_are_changed_in_place_are_noticed():
    params = jax.tree.map(np.array, random_bound(LETTERS))
    context = jfsm.prefill(params, [0], max_len=4)
    params.weights["embed"][0, -1] += 1
    with pytest.raises(jfsm.Error, match="the weights differ"):
        jfsm.generate(params, None, [0], context=context, max_tokens=1)


@pytest.mark.slow
def test_an_empty_prompt_heals_the_end_of_a_prefill_but_not_a_sampled_token():
    params, options = model(PARAMS), {"max_tokens": 3, "keep_context": True}
    context = jfsm.prefill(params, ["It is ", "a"], max_len=16)
    out = jfsm.generate(params, None, ["", ""], context=context, **options)
    assert out.healed.tolist() == [True, False]
    assert_same(out, fresh(params, None, ["It is ", "a"], max_tokens=3))
    spaces = jfsm.generate(params, jfsm.regex(" "), ["", ""], context=out.context, **options).context
    assert not jfsm.generate(params, None, ["", ""], context=spaces, **options).healed.any()
    with pytest.raises(jfsm.Error, match="`heal` takes a token from the prompt, which is empty"):
        jfsm.generate(params, None, ["", ""], context=spaces, heal=True, **options)


def test_a_traced_context_as_wide_as_the_models_is_scored():
    params = model("gpt2")
    score = jax.jit(lambda context: jfsm.score(params, None, " a", " b c", context=context).logprobs)
    expected = jfsm.score(params, None, "Hello a", " b c").logprobs
    found = score(jfsm.prefill(params, "Hello", max_len=128))
    np.testing.assert_allclose(found, np.pad(expected, (0, len(found) - len(expected))), atol=1e-4)
    assert np.isneginf(score(jfsm.prefill(params, "a" * 125, max_len=128))[: len(expected)]).all()


def test_a_gradient_reaches_the_tokens_of_a_context():
    params = random_bound(LETTERS)
    context = jfsm.prefill(params, [3, 3], max_len=8)
    out = jfsm.generate(params, jfsm.regex("[ab]{2}"), [0], context=context, max_tokens=2)

    def loss(params):
        again = jfsm.generate(params, None, [0], context=context, max_tokens=2)
        return jfsm.score(params, None, [0], out, context=context).logprobs.sum() + again.logprobs.sum()

    assert jnp.any(jax.grad(loss)(params).weights["embed"][3])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([[0]] * 3, {}, "2 rows for 3 prompts"),
        ([[0]] * 2, {"context": "text"}, "must be a Context"),
        ([[0]] * 2, {"context": []}, "must be a Context"),
        ([[0]] * 2, {"keep_context": "yes"}, "`keep_context` must be True or False"),
    ],
)
def test_bad_input(prompt, options, message):
    params = random_bound(LETTERS)
    context = jfsm.prefill(params, [[0, 1], [2, 3]], max_len=8)
    with pytest.raises(jfsm.Error, match=message):
        jfsm.generate(params, None, prompt, max_tokens=2, **{"context": context} | options)
