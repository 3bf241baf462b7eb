"""RL rollouts beside tunix's own sampler, on one tunix model. It needs the `tunix` extra.

Both sides sample at a temperature of 1 and give log-probabilities. Only jfsm's has a constraint. No row ends
early, since a random model next to never picks its one end-of-text token, and the constraint cannot end.
"""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, timer

TOKENS = 64
CASES = [(2, 1024, 16), (32, 32, 1)]  # prompts, their tokens, and the samples of each


class Numbers:
    """A tokenizer whose text is the ids themselves, so that neither side spends time on it."""

    def encode(self, text: str) -> list[int]:
        return list(map(int, text.split()))

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

    def bos_id(self) -> int:
        return 0

    pad_id = eos_id = bos_id


def random_llama(fields: dict[str, Any]) -> Any:
    from tunix.models.llama3 import model as llama3

    heads = fields["num_attention_heads"]
    config = llama3.ModelConfig(
        num_layers=fields["num_hidden_layers"],
        vocab_size=fields["vocab_size"],
        embed_dim=fields["hidden_size"],
        hidden_dim=fields["intermediate_size"],
        num_heads=heads,
        head_dim=fields["hidden_size"] // heads,
        num_kv_heads=fields.get("num_key_value_heads", heads),
        rope_theta=100_000,
        norm_eps=1e-5,
        weight_tying=True,
    )
    graph, shapes = nnx.split(nnx.eval_shape(lambda: llama3.Llama3(config, rngs=nnx.Rngs(0))))
    random, dtype = np.random.default_rng(0), "float32" if subjects.on_cpu() else "bfloat16"

    def drawn(like: Any) -> jax.Array:
        values = random.normal(0, 0.02, like.shape) if like.ndim > 1 else np.ones(like.shape)
        return jax.numpy.asarray(values, dtype)

    return nnx.merge(graph, jax.tree.map(drawn, shapes))


def sides(module: Any, count: int, width: int, samples: int) -> dict[str, Any]:
    from tunix.rl.rollout.base_rollout import CacheConfig, RolloutConfig
    from tunix.rl.rollout.vanilla_rollout import VanillaRollout

    from jfsm.tunix import Rollout

    sizes, vocabulary = module.config, subjects.made_up(module.config.vocab_size)
    config = RolloutConfig(
        max_tokens_to_generate=TOKENS, max_prompt_length=width, temperature=1.0, return_logprobs=True
    )
    cache = CacheConfig(width + TOKENS, sizes.num_layers, sizes.num_kv_heads, sizes.head_dim)
    rollouts = {
        "jfsm": Rollout(
            rollout_actor=module,
            tokenizer=Numbers(),
            rollout_config=config,
            fsm=jfsm.regex(subjects.WORDS),
            vocabulary=vocabulary,
        ),
        "tunix's sampler": VanillaRollout(module, Numbers(), cache),
    }
    ids = np.random.default_rng(0).integers(1, len(vocabulary), (count, width))
    prompts = [Numbers().decode(row) for row in ids.repeat(samples, axis=0).tolist()]
    return {name: functools.partial(each.generate, prompts, config) for name, each in rollouts.items()}


def run(rounds: int) -> Iterator[Comparison]:
    if importlib.util.find_spec("tunix") is None:
        print("Skipped: it needs the `tunix` extra.")
        return
    module = random_llama({**subjects.SMOLLM_SHAPE, "num_hidden_layers": 8})
    for count, width, samples in CASES:
        timers = {name: timer(side, 1) for name, side in sides(module, count, width, samples).items()}
        title = f"{count} prompts of {width:,} tokens, {samples} × {TOKENS} new tokens for each"
        yield compare(title, "s", timers, rounds)
