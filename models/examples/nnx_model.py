"""A Flax NNX model that is itself a `jfsm.Model`: a recurrent one, whose cache is its hidden state."""

import jax
import jax.numpy as jnp
from flax import nnx

import jfsm


class Recurrent(nnx.Module):
    def __init__(self, vocabulary, width, layers, rngs):
        self.vocabulary = vocabulary  # It holds no array, so NNX keeps it static.
        self.embed = nnx.Embed(len(vocabulary), width, rngs=rngs)
        self.cells = nnx.List([nnx.GRUCell(width, width, rngs=rngs) for _ in range(layers)])
        self.head = nnx.Linear(width, len(vocabulary), rngs=rngs)

    def prefill(self, tokens, mask, max_len):
        logits, hidden = self._read(tokens, mask)
        return logits[:, -1], hidden

    def step(self, token, hidden):
        x, states = self.embed(token), []
        for cell, state in zip(self.cells, hidden, strict=True):
            state, x = cell(state, x)
            states.append(state)
        return self.head(x), jnp.stack(states)

    def take(self, hidden, rows):
        """Needed because the cache is [layers, batch, width], and the default indexes axis 0."""
        return hidden[:, rows]

    def forward(self, tokens, mask):
        return self._read(tokens, mask)[0]

    def _read(self, tokens, mask):
        def read_column(hidden, column):
            token, real = column
            logits, following = self.step(token, hidden)
            return jnp.where(real[None, :, None], following, hidden), logits  # Padding leaves no trace.

        start = jnp.zeros((len(self.cells), len(tokens), self.embed.features), jnp.float32)
        hidden, logits = jax.lax.scan(read_column, start, (tokens.T, mask.T))
        return logits.swapaxes(0, 1), hidden


def tiny_model(vocabulary):
    return nnx.jit(lambda: Recurrent(vocabulary, width=16, layers=2, rngs=nnx.Rngs(0)))()


if __name__ == "__main__":
    params = tiny_model(jfsm.Vocabulary([bytes([byte]) for byte in range(256)] + [None], eos_ids=256))
    jfsm.check_model(params)
    print(jfsm.generate(params, jfsm.regex("[0-9]{3}-[a-z]{4}"), list(b"Code: "), max_tokens=16).text)
