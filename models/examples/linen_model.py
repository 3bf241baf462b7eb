"""A Flax Linen model that keeps its keys and values in a "cache" collection, and its `jfsm.Model`."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn

import jfsm


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x, visible, slot):
        batch, _, width = x.shape
        queries, keys, values = nn.DenseGeneral((3, self.heads, width // self.heads))(x).transpose(
            2, 0, 1, 3, 4
        )

        def remember(name, new):
            seen = self.variable(
                "cache", name, jnp.zeros, (batch, visible.shape[-1], *new.shape[2:]), new.dtype
            )
            seen.value = jax.lax.dynamic_update_slice_in_dim(seen.value, new, slot, axis=1)
            return seen.value

        keys, values = remember("keys", keys), remember("values", values)
        attended = nn.dot_product_attention(queries, keys, values, mask=visible[:, None])
        return nn.DenseGeneral(width, axis=(-2, -1))(attended)


class Transformer(nn.Module):
    vocab_size: int
    context_length: int = 64
    width: int = 16
    heads: int = 2
    layers: int = 2

    @nn.compact
    def __call__(self, tokens, positions, visible, slot):
        x = nn.Embed(self.vocab_size, self.width)(tokens) + nn.Embed(self.context_length, self.width)(
            positions
        )
        for _ in range(self.layers):
            x += Attention(self.heads)(nn.LayerNorm()(x), visible, slot)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocab_size)(nn.LayerNorm()(x))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LinenModel:
    """The weights are the leaves. The module and the vocabulary are static."""

    weights: dict
    module: Transformer = dataclasses.field(metadata={"static": True})
    vocabulary: jfsm.Vocabulary = dataclasses.field(metadata={"static": True})

    @property
    def context_length(self):
        return self.module.context_length

    def prefill(self, tokens, mask, max_len):
        # Slots past the prompt will hold real tokens. Until then, causality hides them.
        real = jnp.pad(mask, ((0, 0), (0, max_len - mask.shape[1])), constant_values=True)
        return self._read(tokens, {}, real, jnp.int32(0))

    def step(self, token, cache):
        return self._read(token[:, None], *cache)

    def _read(self, tokens, collection, real, slot):
        slots = slot + jnp.arange(tokens.shape[1])
        positions = jnp.maximum(jnp.cumsum(real, axis=1) - 1, 0)[:, slots]
        visible = real[:, None] & (jnp.arange(real.shape[1])[None, None] <= slots[None, :, None])
        variables = {"params": self.weights, **collection}
        logits, collection = self.module.apply(variables, tokens, positions, visible, slot, mutable="cache")
        return logits[:, -1], (collection, real, slots[-1] + 1)


def tiny_model(vocabulary):
    module, zero = Transformer(len(vocabulary)), jnp.zeros((1, 1), int)
    variables = jax.jit(module.init)(jax.random.key(0), zero, zero, jnp.ones((1, 1, 1), bool), 0)
    return LinenModel(variables["params"], module, vocabulary)


if __name__ == "__main__":
    params = tiny_model(jfsm.Vocabulary([bytes([byte]) for byte in range(256)] + [None], eos_ids=256))
    jfsm.check_model(params)
    print(jfsm.generate(params, jfsm.regex("[0-9]{3}-[a-z]{4}"), list(b"Code: "), max_tokens=16).text)
