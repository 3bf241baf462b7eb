"""tunix's own learners, on jfsm's rollout and engine."""

import dataclasses
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.ppo.ppo_learner import PPOConfig, PPOLearner
from tunix.rl.rl_cluster import Mode
from tunix.rl.utils import create_critic_model

import jfsm
from jfsm.tunix import RLEngine
from tests.tunix import toys

DIGITS = "[0-9]{2,4}"
PATTERNS = {"the answer is ": "(yes|no)[0-9]{1,3}", "Q 12:": DIGITS}  # The first prompt is healed.
EACH = {"fsm": lambda prompt: jfsm.regex(PATTERNS[prompt])}
BATCH = {"prompts": np.array(list(PATTERNS))}


def train(engine, evaluates=False, **algorithm):
    """Rewards high digits. Gives each batch's mean reward."""
    means = []

    def height(prompts, completions, **_):
        assert all(re.fullmatch(PATTERNS[p], text) for p, text in zip(prompts, completions, strict=True))
        rewards = [np.mean([int(digit) for digit in text if digit.isdigit()]) for text in completions]
        means.append(np.mean(rewards))
        return rewards

    batches = [BATCH] * 100
    learner = GRPOLearner(engine, GRPOConfig(**{"num_generations": 4} | algorithm), height)
    learner.train(batches, batches[:1] if evaluates else None)
    return means


def history(engine, name, mode="train"):
    return np.array(engine.actor_trainer.metrics_logger.get_metric_history("actor", name, mode))


def ratio_errors(engine):
    """How far any token's importance ratio is from 1 in each update, by tunix's own loss."""
    return np.maximum(history(engine, "is_ratio/max") - 1, 1 - history(engine, "is_ratio/min"))


def engine_for(actor, reference=None, options=EACH, **arguments):
    config = toys.cluster(options, **arguments)
    return RLEngine(actor=actor, reference=reference, tokenizer=toys.TOKENIZER, cluster_config=config)


def test_grpo_raises_the_reward_with_a_ratio_of_1_at_the_first_step_of_each_batch(caplog):
    engine = engine_for(toys.tiny(), toys.tiny(), steps=40)
    jax.config.update("jax_log_compiles", True)  # tunix removes the listeners of `jax.monitoring`.
    try:
        rewards = train(engine, num_generations=8, num_iterations=2)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert len(rewards) == 20
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 2
    errors = ratio_errors(engine)
    assert len(errors) == 40
    assert errors[::2].max() < 1e-4
    assert errors[1] > 1e-2
    kl = history(engine, "kl")
    assert abs(kl[0]) < 1e-5 < kl[-1]
    assert np.isfinite([history(engine, name) for name in ("loss", "entropy", "grad_norm")]).all()
    compiled = re.findall(r"Finished XLA compilation of jit\((\w+)\)", caplog.text)
    assert [compiled.count(name) for name in ("_prefill", "_run", "masked_logprobs", "_train_step")] == [
        1
    ] * 4


@pytest.mark.parametrize("chunk", [0, 4])
def test_the_loss_has_the_entropy_and_the_gradient_of_the_masked_distribution(chunk):
    start, outputs = toys.tiny(), []
    engine = engine_for(toys.tiny(), steps=1, actor_optimizer=optax.sgd(1.0), compute_logps_chunk_size=chunk)
    generate = engine.rollout.generate
    engine.rollout.generate = lambda *arguments: outputs.append(generate(*arguments)) or outputs[-1]
    rewards = np.arange(8.0) ** 2
    algorithm = GRPOConfig(num_generations=4, beta=0.0, loss_agg_mode="token-mean")
    GRPOLearner(engine, algorithm, lambda **_: rewards.tolist()).train([BATCH])

    (output,), patterns = outputs, [" (yes|no)[0-9]{1,3}"] * 4 + [DIGITS] * 4
    rows = list(zip(patterns, output.left_padded_prompt_tokens, output.tokens, strict=True))
    logprobs = np.concatenate([toys.masked_distributions(start, *row, 0.7) for row in rows])
    entropy = -(np.exp(logprobs) * np.where(np.isinf(logprobs), 0, logprobs)).sum(axis=1).mean()
    np.testing.assert_allclose(history(engine, "entropy"), [entropy], atol=1e-4)

    groups = rewards.reshape(2, 4)
    advantages = ((groups - groups.mean(1, keepdims=True)) / groups.std(1, ddof=1, keepdims=True)).ravel()
    step = jax.tree.map(np.subtract, nnx.state(engine.actor_trainer.model), nnx.state(start))

    def objective(distance):
        moved = jax.tree.map(lambda old, change: old + distance * change, nnx.state(start), step)
        by_row = toys.masked_logprobs(nnx.merge(nnx.graphdef(start), moved), patterns, output).sum(axis=1)
        return advantages @ by_row / len(logprobs)

    # Along its gradient, a function rises by the gradient's squared norm.
    slope = (objective(1e-3) - objective(-1e-3)) / 2e-3
    np.testing.assert_allclose(slope, sum((leaf**2).sum() for leaf in jax.tree.leaves(step)), rtol=0.01)


def test_the_reference_and_the_actor_are_scored_under_the_masks():
    actor, reference = toys.tiny(), toys.tiny(seed=1)
    engine = engine_for(actor, reference)
    output = engine.generate(["the answer is "] * 2 + ["Q 12:"] * 2)
    patterns = [" (yes|no)[0-9]{1,3}"] * 2 + [DIGITS] * 2
    ids = output.left_padded_prompt_tokens, toys.padded(output.tokens)
    found = {
        reference: engine.get_ref_per_token_logps(*ids, -1, toys.END),
        actor: engine.get_actor_per_token_logps(*ids, -1, toys.END),
    }
    for module, logprobs in found.items():
        np.testing.assert_allclose(logprobs, toys.masked_logprobs(module, patterns, output), atol=1e-4)
    with pytest.raises(jfsm.UnsupportedError, match="`segment_ids`"):
        engine.get_ref_per_token_logps(*ids, -1, toys.END, segment_ids=ids[1])
    with pytest.raises(jfsm.UnsupportedError, match="`temperature`"):
        engine.get_actor_per_token_logps(*ids, -1, toys.END, temperature=1.0)


def test_qwix_adapters_train_with_filters_processors_a_budget_and_micro_batches():
    base = toys.tiny()
    provider = qwix.LoraProvider(module_path=".*q_proj|.*up_proj|.*down_proj", rank=2, alpha=2.0)
    actor = qwix.apply_lora_to_model(base, provider, **base.get_model_input(), rngs=nnx.Rngs(0))
    options = EACH | {"close_in_budget": True, "processors": [jfsm.processors.repetition_penalty(1.5)]}
    configs = {
        Mode.TRAIN: toys.config(top_k=6, top_p=0.9, max_tokens_to_generate=3),
        Mode.EVAL: toys.config(top_p=None, max_tokens_to_generate=3),
    }
    sizes = {"mini_batch_size": 2, "train_micro_batch_size": 1, "rollout_micro_batch_size": 2}
    engine = engine_for(actor, base, options, steps=3, rollout_config=configs, **sizes)
    train(engine, evaluates=True)
    assert ratio_errors(engine).max() < 1e-4
    assert abs(history(engine, "kl")[-1]) > 1e-4
    assert np.isfinite(history(engine, "loss", "eval")).all()


def test_a_model_of_jfsm_trains_its_adapters_on_old_log_probabilities_that_are_taken_again():
    base = toys.decoder()
    engine = engine_for(jfsm.lora.add(base, key=jax.random.key(1), rank=2), base, steps=3)
    train(engine, use_rollout_logps=False)
    assert ratio_errors(engine).max() < 1e-4
    assert abs(history(engine, "kl")[-1]) > 1e-5


def test_rows_that_think_and_then_write_json_or_free_text_have_a_ratio_of_1():
    schema = jfsm.json_schema({"type": "array", "items": {"type": "integer"}, "maxItems": 40})
    options = {"fsm": lambda prompt: schema if prompt.endswith(" ") else None, "close_in_budget": True}
    options |= {"think_until": "then", "think_tokens": 2, "min_p": 0.01, "stop_at": "."}
    config, texts = toys.config(max_tokens_to_generate=10), []
    engine = engine_for(toys.tiny(), options=options, steps=1, rollout_config=config)

    def length(completions, **_):
        texts.extend(completions)
        return list(map(len, completions))

    GRPOLearner(engine, GRPOConfig(num_generations=4, beta=0.0), length).train([BATCH])
    assert all(isinstance(json.loads(text.split("then", 1)[1]), list) for text in texts[:4])
    assert ratio_errors(engine).max() < 1e-4


def test_a_copy_in_another_dtype_follows_an_offloaded_actor():
    config = toys.config(data_type=jnp.bfloat16)
    engine = engine_for(toys.tiny("llama3"), rollout_config=config, offload_to_cpu=True)
    train(engine, beta=0.0)
    trained, held = (
        jax.tree.leaves(nnx.state(x)) for x in (engine.actor_trainer.model, engine.rollout.model())
    )
    assert not np.allclose(trained[0], jax.tree.leaves(nnx.state(toys.tiny("llama3")))[0])
    for ours, theirs in zip(held, trained, strict=True):
        assert (ours.dtype, theirs.dtype) == (jnp.bfloat16, jnp.float32)
        np.testing.assert_array_equal(ours, np.asarray(theirs).astype(jnp.bfloat16))


def test_ppo_clips_nothing_in_its_first_epoch():
    config = toys.cluster({"fsm": jfsm.regex(DIGITS)}, critic_optimizer=optax.sgd(0.01))
    engine = RLEngine(
        actor=toys.tiny(),
        critic=create_critic_model(toys.tiny()),
        tokenizer=toys.TOKENIZER,
        cluster_config=config,
    )
    algorithm = PPOConfig(beta=0.0, epsilon=1e-4, entropy_coef=0.01)
    learner = PPOLearner(engine, algorithm, reward_fns=lambda completions, **_: list(map(len, completions)))
    learner.train([{"prompts": np.array(["Q 12:", "Q 3:"] * 2)}] * 2)
    assert history(engine, "pg_clipfrac").tolist() == [0, 0]
    assert 0 < history(engine, "loss/entropy")[0] < np.log(sum(map(str.isdigit, toys.TEXTS)) + 1)


def test_the_engine_of_tunix_cannot_train_on_this_rollout():
    actor = toys.tiny()
    engine = rl_cluster.RLEngine(actor=actor, tokenizer=toys.TOKENIZER, cluster_config=toys.cluster(EACH))
    with pytest.raises(jfsm.UnsupportedError, match=r"jfsm\.tunix\.RLEngine"):
        train(engine, beta=0.0)
    with pytest.raises(jfsm.UnsupportedError, match=r"jfsm\.tunix\.RLEngine"):
        engine.update_actor([], None)
    assert engine.actor_trainer.train_steps == 0


def test_the_engine_refuses_by_name():
    with pytest.raises(jfsm.UnsupportedError, match="max_seq_tokens_per_device"):
        engine_for(toys.tiny(), max_seq_tokens_per_device=64)
    with pytest.raises(jfsm.UnsupportedError, match="beam_size"):
        engine_for(
            toys.tiny(), rollout_config={Mode.TRAIN: toys.config(), Mode.EVAL: toys.config(beam_size=2)}
        )
    vanilla = dataclasses.replace(toys.cluster({}), rollout_engine="vanilla")
    with pytest.raises(jfsm.Error, match="rollout_engine"):
        RLEngine(actor=toys.tiny(), tokenizer=toys.TOKENIZER, cluster_config=vanilla)
