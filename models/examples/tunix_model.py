"""A model from `google-tunix` as a `jfsm.Model`. docs/models.md says how to install and run it."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from tunix.models.qwen3 import model as qwen3

import jfsm


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TunixModel:
    """Tunix's modules are not pytrees, so this holds one as `nnx.split` gives it."""

    graph: nnx.GraphDef = dataclasses.field(metadata={"static": True})
    weights: nnx.State
    vocabulary: jfsm.Vocabulary = dataclasses.field(metadata={"static": True})

    @property
    def module(self):
        return nnx.merge(self.graph, self.weights)

    def prefill(self, tokens, mask, max_len):
        layers = self.module.init_cache(len(tokens), max_len, jax.tree.leaves(self.weights)[0].dtype)
        # Slots past the prompt will hold real tokens. Until then, causality hides them.
        real = jnp.pad(mask, ((0, 0), (0, max_len - mask.shape[1])), constant_values=True)
        logits, cache = self._read(tokens, layers, real, jnp.int32(0))
        return logits[:, -1], cache

    def step(self, token, cache):
        logits, cache = self._read(token[:, None], *cache)
        return logits[:, 0], cache

    def forward(self, tokens, mask):
        return self._read(tokens, None, mask, jnp.int32(0))[0]

    def _read(self, tokens, layers, real, slot):
        slots = slot + jnp.arange(tokens.shape[1])
        positions = jnp.maximum(jnp.cumsum(real, axis=1) - 1, 0)[:, slots]
        visible = real[:, None] & (jnp.arange(real.shape[1])[None, None] <= slots[None, :, None])
        logits, layers = self.module(tokens, positions, layers, visible)
        return logits, (layers, real, slots[-1] + 1)


def tiny_model(vocabulary):
    config = qwen3.ModelConfig(
        num_layers=2,
        vocab_size=len(vocabulary),
        embed_dim=32,
        hidden_dim=64,
        num_heads=4,
        head_dim=8,
        num_kv_heads=2,
        rope_theta=1_000_000,
        norm_eps=1e-6,
    )
    return TunixModel(*nnx.split(qwen3.Qwen3(config, rngs=nnx.Rngs(0))), vocabulary)


if __name__ == "__main__":
    params = tiny_model(jfsm.Vocabulary([bytes([byte]) for byte in range(256)] + [None], eos_ids=256))
    jfsm.check_model(params)
    print(jfsm.generate(params, jfsm.regex("[0-9]{3}-[a-z]{4}"), list(b"Code: "), max_tokens=16).text)
