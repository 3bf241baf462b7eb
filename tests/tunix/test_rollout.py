import dataclasses
import io
import re

import jax
import numpy as np
import pytest
import sentencepiece
from flax import nnx
from tunix.rl.rollout.base_rollout import CacheConfig
from tunix.rl.rollout.vanilla_rollout import VanillaRollout

import jfsm
from jfsm.tunix import Rollout
from tests.tunix import toys

DIGITS = "[0-9]{2,4}"
PROMPTS = ["Q 12:", "the answer is then"]


def rollout_of(config=None, module=None, tokenizer=toys.TOKENIZER, **options):
    module, config = module or toys.tiny(), config or toys.config()
    return Rollout(rollout_actor=module, tokenizer=tokenizer, rollout_config=config, **options)


def scores(rollout, output):
    return rollout.get_per_token_logps(output.left_padded_prompt_tokens, toys.padded(output.tokens))


def test_greedy_rows_without_a_constraint_are_those_of_the_sampler_of_tunix():
    module, config = toys.tiny(), toys.config(top_p=None)
    theirs = VanillaRollout(module, toys.TOKENIZER, CacheConfig(32, 1, 2, 8)).generate(PROMPTS, config)
    ours = rollout_of(config, module, heal=False).generate(PROMPTS, config)
    assert ours.text == theirs.text
    for row, ids in enumerate(theirs.tokens):  # tunix's sampler leaves the end-of-text id out.
        assert ours.tokens[row].tolist() == [*ids, toys.END][:6]
        np.testing.assert_allclose(ours.logprobs[row][: len(ids)], theirs.logprobs[row], atol=1e-4)
    np.testing.assert_array_equal(ours.prompt_lengths, theirs.prompt_lengths)
    prompts = theirs.left_padded_prompt_tokens
    np.testing.assert_array_equal(ours.left_padded_prompt_tokens, np.where(prompts == toys.END, -1, prompts))


def test_ids_join_into_what_was_sampled_under_each_prompts_constraint():
    patterns = {"the answer is ": "(yes|no)[0-9]?", "Q 12:": DIGITS}
    rollout, prompts = rollout_of(fsm=lambda text: jfsm.regex(patterns[text])), np.repeat(list(patterns), 4)
    output = rollout.generate(prompts, toys.config())
    rows = zip(prompts, output.left_padded_prompt_tokens, output.tokens, output.text, strict=True)
    for prompt, before, after, text in rows:
        assert re.fullmatch(patterns[prompt], text)
        joined = toys.TOKENIZER.decode([*before[before >= 0], *after])
        assert joined.removesuffix("</s>") == "<s>" + prompt + text
    assert output.prompt_lengths[0] == len(toys.TOKENIZER.encode(prompts[0])) - 1
    assert any(ids[-1] == toys.END for ids in output.tokens)
    assert len(set(output.text[4:])) > 1
    expected = toys.masked_logprobs(toys.tiny(), [" (yes|no)[0-9]?"] * 4 + [DIGITS] * 4, output)
    np.testing.assert_allclose(toys.padded(output.logprobs, filler=0), expected, atol=1e-4)
    np.testing.assert_allclose(scores(rollout, output), expected, atol=1e-4)


def test_new_weights_are_used_and_compile_nothing(compiled):
    rollout, other = rollout_of(fsm=jfsm.regex(DIGITS)), toys.tiny(seed=1)
    scores(rollout, rollout.generate(PROMPTS, toys.config()))
    compiled.clear()
    with jax.transfer_guard("disallow_explicit"):
        rollout.update_params(nnx.state(other), (nnx.Param,))
    output = rollout.generate(PROMPTS, toys.config())
    again = scores(rollout, output)
    assert not compiled
    expected = toys.masked_logprobs(other, [DIGITS] * 2, output)
    np.testing.assert_allclose(toys.padded(output.logprobs, filler=0), expected, atol=1e-4)
    np.testing.assert_allclose(again, expected, atol=1e-4)


def test_each_call_draws_afresh_and_a_seed_repeats_a_run():
    def run(seed):
        config = toys.config(seed=seed, temperature=5.0, return_logprobs=False)
        rollout = rollout_of(config, fsm=jfsm.regex(DIGITS))
        outputs = [rollout.generate(PROMPTS, config) for _ in range(2)]
        assert outputs[0].logprobs is None
        return [output.text for output in outputs]

    first = run(3)
    assert first[0] != first[1]
    assert first == run(jax.random.key(3)) == run(jax.random.PRNGKey(3)) != run(4)


def test_prompts_may_be_ids_and_rows_of_others_are_refused():
    asked = []
    rollout = rollout_of(fsm=lambda text: asked.append(text) or jfsm.regex(DIGITS))
    ids = [toys.TOKENIZER.encode(prompt) for prompt in PROMPTS]
    output = rollout.generate(None, toys.config(), prompt_token_ids=ids)
    assert asked == ["<s>" + prompt for prompt in PROMPTS]
    assert [row[row >= 0].tolist() for row in output.left_padded_prompt_tokens] == ids
    longer = dataclasses.replace(output, tokens=[output.tokens[0], np.append(output.tokens[1], 7)])
    with pytest.raises(jfsm.UnsupportedError, match=r"Row 1 is not one that .* several turns"):
        scores(rollout, longer)
    rollout.generate(PROMPTS, toys.config())
    assert np.isfinite(scores(rollout, output)).all()
    rollout.generate(PROMPTS, toys.config())
    with pytest.raises(jfsm.UnsupportedError, match="last two steps"):
        scores(rollout, output)


def test_equal_ids_under_different_masks_are_refused():
    rollout = rollout_of(fsm=lambda text: jfsm.regex("yes" if text[-1] == " " else " yes"))
    output = rollout.generate(["Q: "] * 8 + ["Q:"] * 8, toys.config())
    with pytest.raises(jfsm.Error, match="different masks"):
        scores(rollout, output)


def test_eos_tokens_replace_the_tokenizers_and_special_tokens_keep_their_names():
    config = toys.config(eos_tokens=[toys.TOKENIZER.convert_tokens_to_ids("<unk>")], top_k=1)
    rollout = rollout_of(config, fsm=jfsm.special("</s>") + jfsm.regex("1+"))
    output = rollout.generate(PROMPTS, config)
    assert rollout.eos_id() == config.eos_tokens[0]
    assert all(re.fullmatch("</s>1+", text) for text in output.text)


def test_a_sentencepiece_tokenizer_serves():
    file, lines = io.BytesIO(), ["the answer is yes", "the answer is no", "Q 12"] * 10
    sizes = {"vocab_size": 280, "byte_fallback": True, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **sizes)
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    config = toys.config(max_tokens_to_generate=8)
    output = rollout_of(config, tokenizer=tokenizer, fsm=jfsm.regex(" (yes|no)é")).generate(["is"], config)
    assert output.text[0] in (" yesé", " noé")
    prompt = output.left_padded_prompt_tokens[0]
    assert prompt[prompt >= 0].tolist() == [tokenizer.bos_id(), *tokenizer.encode("is")]
    assert (
        tokenizer.decode([*prompt[prompt >= 0].tolist(), *output.tokens[0].tolist()]) == "is" + output.text[0]
    )


def test_logits_that_are_nan_raise():
    graph, state = nnx.split(toys.tiny())
    broken = nnx.merge(graph, jax.tree.map(lambda leaf: leaf * np.nan, state))
    with pytest.raises(jfsm.Error, match="Row 0 has no token"):
        rollout_of(module=broken, fsm=jfsm.regex(DIGITS)).generate(PROMPTS, toys.config())


@pytest.mark.parametrize(
    "fields", [{"beam_size": 2}, {"return_logits": True}, {"num_logprobs": 2}, {"tensor_parallel_size": 2}]
)
def test_a_field_of_the_config_that_it_cannot_honour_is_refused_by_name(fields):
    with pytest.raises(jfsm.UnsupportedError, match=f"`{next(iter(fields))}`"):
        rollout_of(toys.config(**fields))
    with pytest.raises(jfsm.UnsupportedError, match=f"`{next(iter(fields))}`"):
        rollout_of().generate(PROMPTS, toys.config(**fields))


@pytest.mark.parametrize(
    "options",
    [{"num_samples": 2}, {"top_k": 2}, {"min_p": [0.1, 0.2]}, {"stop_at": [["a"], ["b"]]}, {"fsm": "a+"}],
)
def test_an_option_is_refused_by_name(options):
    with pytest.raises(jfsm.Error, match=f"`{next(iter(options))}`"):
        rollout_of(**options)


def test_a_later_config_keeps_the_end_of_text_ids():
    with pytest.raises(jfsm.UnsupportedError, match="`eos_tokens`"):
        rollout_of().generate(PROMPTS, toys.config(eos_tokens=[5]))
