"""Tiny models, a tokenizer, a cluster, and masked log-probabilities that are worked out without jfsm."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import regex
from flax import nnx
from scipy.special import log_softmax
from transformers import PreTrainedTokenizerFast
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.gemma4 import model as gemma4
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3p5 import model as qwen3p5
from tunix.rl.rl_cluster import ClusterConfig, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import RolloutConfig

import jfsm
from jfsm.models.loading import random_model
from jfsm.tunix import Rollout
from tests.tokenizer_kinds import tokenizer_of_kind

TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=tokenizer_of_kind("byte-level"), bos_token="<s>", eos_token="</s>", pad_token="</s>"
)
SIZE, END = len(TOKENIZER), TOKENIZER.eos_token_id
TEXTS = [TOKENIZER.decode([id_]) for id_ in range(SIZE)]

_SHAPE = {
    "num_layers": 1,
    "embed_dim": 16,
    "hidden_dim": 32,
    "num_heads": 4,
    "head_dim": 8,
    "num_kv_heads": 2,
}
_LLAMA = {**_SHAPE, "vocab_size": SIZE, "rope_theta": 10_000, "norm_eps": 1e-6}
_GEMMA = {**_SHAPE, "num_embed": SIZE, "sliding_window_size": 4}
FAMILIES = {
    "llama3": lambda: (llama3.Llama3, llama3.ModelConfig(**_LLAMA)),
    "qwen2": lambda: (qwen2.Qwen2, qwen2.ModelConfig(**_LLAMA)),
    "qwen3": lambda: (qwen3.Qwen3, qwen3.ModelConfig(**_LLAMA)),
    "gemma": lambda: (
        gemma.Gemma,
        gemma.ModelConfig(
            **_GEMMA,
            final_logit_softcap=30.0,
            use_post_attn_norm=True,
            use_post_ffw_norm=True,
            attention_types=(gemma.AttentionType.LOCAL_SLIDING,),
        ),
    ),
    "gemma3": lambda: (gemma3.Gemma3, gemma3.ModelConfig(**_GEMMA)),
    "gemma4": lambda: (gemma4.Gemma4, gemma4.ModelConfig(**_GEMMA)),
    "qwen3p5": lambda: (
        qwen3p5.Qwen3p5,
        qwen3p5.ModelConfig(
            **_LLAMA | {"num_layers": 2},
            full_attention_interval=2,
            linear_num_key_heads=2,
            linear_num_value_heads=2,
            linear_key_head_dim=8,
            linear_value_head_dim=8,
        ),
    ),
}


def tiny(family="qwen3", seed=0, **fields):
    """All its weights are random, since tunix starts some at 0, which would hide a wrong position."""
    kind, config = FAMILIES[family]()
    config = dataclasses.replace(
        config, **dict.fromkeys({"dtype", "param_dtype"} & set(dir(config)), jnp.float32), **fields
    )
    graph, shapes = nnx.split(nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0))))
    random = np.random.default_rng(seed)

    def drawn(like):
        return jnp.asarray(random.normal(like.ndim == 1, 0.3, like.shape).astype(np.float32))

    return nnx.merge(graph, jax.tree.map(drawn, shapes))


def decoder(mesh=None):
    fields = {"model_type": "llama", "vocab_size": SIZE, "hidden_size": 16, "intermediate_size": 32}
    fields |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    return random_model(fields, jfsm.Vocabulary.from_tokenizer(TOKENIZER), jax.random.key(0), mesh=mesh)


def config(**fields):
    usual = {
        "max_tokens_to_generate": 6,
        "max_prompt_length": 16,
        "temperature": 0.7,
        "return_logprobs": True,
    }
    return RolloutConfig(**usual | fields)


def mesh_on(devices, shape=(1, 1)):
    return jax.sharding.Mesh(np.reshape(devices, shape), ("fsdp", "tp"))


def cluster(options, steps=2, rollout_config=None, meshes=None, offload_to_cpu=False, **training):
    optimizer = optax.adam(0.02)
    training = {"actor_optimizer": optimizer, "eval_every_n_steps": 100, "max_steps": steps} | training
    return ClusterConfig(
        role_to_mesh=dict.fromkeys(Role, mesh_on(jax.devices()[:1])) | (meshes or {}),
        rollout_engine=functools.partial(Rollout, **options),
        training_config=RLTrainingConfig(**training),
        rollout_config=rollout_config or config(),
        offload_to_cpu=offload_to_cpu,
        gc_collect_after_weight_sync=False,
    )


def padded(rows, width=6, filler=-1):
    return np.array([np.pad(row, (0, width - len(row)), constant_values=filler) for row in rows])


@jax.jit
def _logits(graph, state, ids):
    width = ids.shape[1]
    return nnx.merge(graph, state)(ids, jnp.arange(width)[None], None, jnp.tri(width, dtype=bool)[None])[0][0]


def raw_logits(module, prompt, completion, width=32):
    """Before each token of the completion, from one pass of the bare module over this row alone."""
    prompt = prompt[prompt >= 0]
    ids = padded([np.concatenate([prompt, completion])], width, 0)
    return np.asarray(_logits(*nnx.split(module), ids), np.float64)[len(prompt) - 1 :][: len(completion)]


def masked_distributions(module, pattern, prompt, completion, temperature):
    """Log-probabilities over the vocabulary, where `pattern` is for all that the completion's ids spell."""
    logits, written = raw_logits(module, prompt, completion) / temperature, ""
    for row, token in zip(logits, completion, strict=True):
        allowed = [bool(regex.fullmatch(pattern, written + text, partial=True)) for text in TEXTS]
        allowed[END] = bool(regex.fullmatch(pattern, written))
        row[np.logical_not(allowed)], written = -np.inf, written + TEXTS[token]
    return log_softmax(logits, axis=1)


def masked_logprobs(module, patterns, output, temperature=0.7):
    """Of each row of a rollout's output, padded with 0."""
    rows = zip(patterns, output.left_padded_prompt_tokens, output.tokens, strict=True)
    each = [masked_distributions(module, *row, temperature)[np.arange(len(row[2])), row[2]] for row in rows]
    return padded(each, filler=0)
