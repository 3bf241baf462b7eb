"""Drafts change how many passes a row takes, and nothing else."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

import jfsm
from jfsm import Finish, processors
from jfsm.decode.inputs import tuning
from jfsm.decode.model import adapt
from tests.decode.passes import assert_same, model
from tests.decode.toys import Wrapped, byte_tokenizer, random_bound, vocabulary_of

RECORD = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "kind": {"enum": ["cat", "cow"]}},
    "required": ["id", "kind"],
}
PATTERNS = ["(abc|abd)+[0-9]", "café|cafè", "(hello world [0-9] )+", "[ab]{3}xyzzy[ab]*", ""]
CONSTRAINTS = [*map(jfsm.regex, PATTERNS), jfsm.json_schema(RECORD), None]
ROWS = 5


def random_call(rng, params, kind):
    """Shapes depend only on `kind`, so that all the seeds share their programs."""
    prompts = [rng.integers(60, 70, length).tolist() for length in rng.integers(2, 16, ROWS)]
    options = {
        "max_tokens": int(rng.integers(1, 40)),
        "stop_at": str(rng.choice(["lo w", "zz", "dab", '"co'])),
    }
    if kind != "greedy":
        options |= {"key": jax.random.key(rng.integers(99)), "temperature": rng.choice([0, 0.3, 1], ROWS)}
    if kind == "everything":
        options |= {
            "max_tokens": int(rng.integers(30, 40)),
            "top_k": rng.integers(1, 9, ROWS),
            "top_p": 0.9,
            "top_logprobs": 2,
            "num_samples": 2,
            "processors": [processors.frequency_penalty(rng.random()), processors.min_tokens(9)],
            "close_in_budget": True,
            "think_until": "so: ",
            "think_tokens": int(rng.integers(4)),
            "heal": True,
        }
    return jfsm.stack(CONSTRAINTS, params)[rng.integers(len(CONSTRAINTS), size=ROWS)], prompts, options


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A prompt ends in")
@pytest.mark.parametrize(
    ("name", "kind", "ways"),
    [
        ("gemma3-text", "greedy", [(7, None)]),
        ("gpt2", "sampled", [(0, 2), (15, 1)]),
        ("gemma3-text", "everything", [(5, 3)]),
    ],
)
def test_every_width_and_batch_size_gives_the_tokens_of_plain_decoding(name, kind, ways):
    params, endings, saved = model(name), set(), np.zeros(len(ways), int)
    for seed in range(12):
        fsm, prompts, options = random_call(np.random.default_rng(seed), params, kind)
        plain = jfsm.generate(params, fsm, prompts, draft_tokens=0, **options)
        np.testing.assert_array_equal(plain.steps, np.maximum(plain.lengths, 1))
        endings.update(np.ravel(plain.finish_reason).tolist())
        for way, (guesses, slots) in enumerate(ways):
            found = jfsm.generate(params, fsm, prompts, draft_tokens=guesses, batch_size=slots, **options)
            assert_same(found, plain)
            assert (found.steps <= plain.steps).all()
            assert (found.steps * (guesses + 1) >= plain.steps).all()
            saved[way] += (plain.steps - found.steps).sum()
    assert endings == {Finish.STOP, Finish.END, Finish.LENGTH}
    assert [passes > 100 for passes in saved] == [guesses > 0 for guesses, _ in ways]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A prompt ends in")
def test_the_prefill_checks_guesses():
    """It has the shapes of the greedy calls above, so it compiles nothing after them."""
    params = model("gemma3-text")
    _, prompts, options = random_call(np.random.default_rng(0), params, "greedy")
    fsm = jfsm.stack(CONSTRAINTS, params)[np.full(ROWS, PATTERNS.index("(hello world [0-9] )+"))]
    options |= {"max_tokens": 6, "stop_at": "zz"}
    out = jfsm.generate(params, fsm, prompts, draft_tokens=7, **options)
    assert (out.steps.tolist(), out.lengths.tolist()) == ([1] * ROWS, [6] * ROWS)
    assert_same(out, jfsm.generate(params, fsm, prompts, draft_tokens=0, **options))


LETTERS = vocabulary_of(*"abcdefgh")


def test_a_row_ends_inside_an_accepted_draft():
    fsm = [jfsm.regex(pattern) for pattern in ("abcdefgh", "abcd", "abcdefgh")]
    call, options = (
        (random_bound(LETTERS), fsm, [[7]] * 3),
        {"max_tokens": [9, 9, 4], "stop_at": [["cd"], [], []]},
    )
    out = jfsm.generate(*call, draft_tokens=7, **options)
    assert (out.text, out.steps.tolist()) == (["abcd"] * 3, [2] * 3)
    assert out.finish_reason.tolist() == [Finish.STOP, Finish.END, Finish.LENGTH]
    assert_same(out, jfsm.generate(*call, draft_tokens=0, **options))


@pytest.mark.slow
def test_letters_that_share_their_first_byte_are_both_reached():
    vocabulary = vocabulary_of("c", "a", "f", "caf", b"\xc3", b"\xa9", b"\xa8", "é", b"f\xc3")
    call = (random_bound(vocabulary), jfsm.regex("café|cafè"), [0])
    options = {"key": jax.random.key(0), "num_samples": 64, "max_tokens": 6, "temperature": 9}
    out = jfsm.generate(*call, draft_tokens=4, **options)
    assert set(out.text) == {"café", "cafè"}
    assert_same(out, jfsm.generate(*call, draft_tokens=0, **options))


@pytest.mark.slow
def test_a_tokenizer_that_normalises_does_not_change_forced_text():
    tokenizer = byte_tokenizer()
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.NFKC(), tokenizers.normalizers.Lowercase()]
    )
    params = random_bound(jfsm.Vocabulary.from_tokenizer(tokenizer, eos_ids=256))
    out = jfsm.generate(params, jfsm.choice(["Oﬃce Ⅸ"]), "a", draft_tokens=15, max_tokens=16)
    assert (out.text, out.steps) == ("Oﬃce Ⅸ", 2)


@pytest.mark.slow
def test_a_traced_table_from_a_file_drafts(tmp_path):
    params = random_bound(LETTERS)
    jfsm.compile(jfsm.regex("abcdefgh"), params).save(tmp_path / "table")
    run = jax.jit(lambda table, ids: jfsm.generate(params, table, ids, max_tokens=9, draft_tokens=7))
    out = run(jfsm.TokenFSM.load(tmp_path / "table"), np.array([0]))
    assert (out.text, out.steps) == ("abcdefgh", 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-untied", "phi3"])
def test_a_guess_that_breaks_the_model_does_not_fail_the_row(name):
    """`phi3` reads a row again, with its guesses, when it outgrows LongRoPE's short length."""
    params = model(name)
    a, b = params.tokenizer.convert_tokens_to_ids(["a", "b"])
    embedding, *others = jax.tree.leaves(params)
    broken = jax.tree.unflatten(jax.tree.structure(params), [embedding.at[a].set(jnp.nan), *others])
    call = broken, jfsm.regex("([ab]c){4}"), [[70] * 5, [70, a]]
    options = {"processors": [processors.logit_bias({b: 99})], "max_tokens": 9}
    out = jfsm.generate(*call, draft_tokens=3, **options)
    assert (out.text, out.finish_reason.tolist()) == (["bc" * 4, ""], [Finish.END, Finish.ERROR])
    assert_same(out, jfsm.generate(*call, draft_tokens=0, **options))


@pytest.mark.slow
def test_refilled_rows_draft_with_64_bit_types_enabled():
    call = random_bound(LETTERS), jfsm.regex("abc[d-h]{3}"), [[0], [1], [2]]
    with jax.enable_x64():
        wide = jfsm.generate(*call, max_tokens=8, draft_tokens=3, batch_size=2)
    assert wide.text == jfsm.generate(*call, max_tokens=8, draft_tokens=0).text


@pytest.mark.slow
def test_by_default_a_pass_drafts_only_while_that_pays(monkeypatch):
    widths = []

    def apply(table, ids):
        return table[ids]

    @jax.tree_util.register_pytree_with_keys_class
    class Watched(type(jfsm.bind(apply, 0, LETTERS))):
        def extend(self, tokens, cache):
            jax.debug.callback(lambda: widths.append(tokens.shape[1]))
            return super().extend(tokens, cache)

    monkeypatch.setattr(tuning, "_device", lambda: tuning._CPU)
    table = jnp.zeros((600, 9))  # Large, for its vocabulary.
    params = Watched(
        *(getattr(jfsm.bind(apply, table, LETTERS), f.name) for f in dataclasses.fields(Watched))
    )

    def passes(pattern, least=0):
        widths.clear()
        call = params, jfsm.regex(pattern), [0]
        options = {"key": jax.random.key(0), "max_tokens": 200, "processors": [processors.min_tokens(least)]}
        out = jax.block_until_ready(jfsm.generate(*call, **options))
        assert_same(out, jfsm.generate(*call, draft_tokens=0, **options))
        jax.effects_barrier()
        return int(out.steps), len(widths)

    steps, drafted = passes("(abcdefgh){8}")
    assert 4 <= drafted < steps <= 6
    steps, drafted = passes("[a-h]+", least=200)
    assert steps > 150
    assert drafted < steps / 4


@pytest.mark.parametrize(
    ("device", "guesses"), [(tuning._CPU, [15, 3, 0, 0, 0]), (tuning._ACCELERATOR, [7, 7, 7, 3, 0])]
)
def test_the_default_follows_the_model_the_batch_and_the_device(monkeypatch, device, guesses):
    monkeypatch.setattr(tuning, "_device", lambda: device)
    large, small = adapt(random_bound(LETTERS, positions=1000)), adapt(random_bound(LETTERS))
    assert [tuning.drafting(large, rows, None, 64).tokens for rows in (1, 4, 8, 16, 64)] == guesses
    assert tuning.drafting(small, 1, None, 64).tokens == 0


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerators_drafts_add_no_loop_and_give_the_same_tokens(monkeypatch, platform):
    def run(guesses, ids):
        return jfsm.generate(
            random_bound(LETTERS), jfsm.regex("abc[d-h]+"), ids, max_tokens=9, draft_tokens=guesses
        )

    monkeypatch.setattr(tuning, "_device", lambda: tuning._ACCELERATOR)
    plain, drafted, ids = (
        jax.jit(lambda ids: run(0, ids)),
        jax.jit(lambda ids: run(3, ids)),
        np.array([[0], [1]]),
    )
    modules = [jax.export.export(each, platforms=[platform])(ids).mlir_module() for each in (plain, drafted)]
    # A running sum is lowered with a loop, which XLA replaces with one kernel.
    loops = [each.count("stablehlo.while") - each.count("private @chlo.scan") for each in modules]
    assert loops[0] == loops[1]
    if platform == "cuda":
        assert_same(drafted(ids), plain(ids))


def test_a_model_without_cursors_goes_without_drafts():
    class Louder(Wrapped):
        """It passes `extend` on, but that would skip its own `step`."""

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def step(self, token, cache):
            logits, cache = self.inner.step(token, cache)
            return 3 * logits, cache

    jax.tree_util.register_dataclass(Louder, ["inner"], ["kind"])
    inner = random_bound(LETTERS, positions=80)

    @jax.tree_util.register_pytree_with_keys_class
    class Subclass(type(inner)):
        def step(self, token, cache):
            return super().step(token, cache)

    for params in (Wrapped(inner), Louder(inner, "louder"), Subclass(*vars(inner).values())):
        out = jfsm.generate(params, jfsm.regex("abcd"), [0], draft_tokens=3, max_tokens=8)
        assert (out.text, out.steps) == ("abcd", 4)


@pytest.mark.parametrize("value", [-1, 2.0, True, "3", 256])
def test_bad_widths_are_refused(value):
    with pytest.raises(jfsm.Error, match="`draft_tokens` must be an integer from 0 to 255"):
        jfsm.generate(random_bound(LETTERS), None, [0], draft_tokens=value)
