"""Models small enough that a test can work out by hand what they must generate."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import jfsm
from jfsm.models.loading import random_model


def vocabulary_of(*pieces, eos=1):
    """The pieces, then `eos` end-of-text ids."""
    tokens = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    return jfsm.Vocabulary([*tokens, *[None] * eos], range(len(tokens), len(tokens) + eos))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Script:
    """A prompt that ends in id r gets `logits[r, t]` at step t, whatever was sampled."""

    logits: jax.Array
    vocabulary: jfsm.Vocabulary = dataclasses.field(metadata={"static": True})

    def prefill(self, tokens, mask, max_len):
        return self.step(None, (tokens[:, -1], jnp.int32(0)))

    def step(self, token, cache):
        script, step = cache
        return self.logits[script, jnp.minimum(step, self.logits.shape[1] - 1)], (script, step + 1)


def constant(vocabulary, *rows):
    """Prompt `[r]` gets the logits `rows[r]` at every step."""
    return Script(jnp.asarray(rows, jnp.float32)[:, None], vocabulary)


def reciting(vocabulary, *sequences):
    """Prompt `[r]` prefers the ids of `sequences[r]` in turn, then end-of-text."""
    ids = np.full((len(sequences), max(map(len, sequences)) + 1), vocabulary.eos_ids[0])
    for row, sequence in zip(ids, sequences, strict=True):
        row[: len(sequence)] = sequence
    return Script(jnp.asarray(10 * np.eye(len(vocabulary), dtype=np.float32)[ids]), vocabulary)


def running_mean(weights, tokens):
    """A causal function in which every earlier token and its position matter."""
    hidden = weights["embed"][tokens] * weights["position"][None, : tokens.shape[1]]
    counts = jnp.arange(1, tokens.shape[1] + 1, dtype=jnp.float32)[None, :, None]
    return jnp.dot(
        jnp.tanh(jnp.cumsum(hidden, axis=1) / jnp.sqrt(counts)), weights["head"], precision="highest"
    )


def random_bound(vocabulary, seed=0, positions=64):
    rng = np.random.default_rng(seed)
    shapes = {"embed": (len(vocabulary), 8), "position": (positions, 8), "head": (8, len(vocabulary))}
    weights = {name: jnp.asarray(rng.normal(size=shape), jnp.float32) for name, shape in shapes.items()}
    return jfsm.bind(running_mean, weights, vocabulary)


def byte_tokenizer(*words):
    """A byte-level tokenizer. Each word is a token too, and `<eos>`, `<end>` and `<mark>` are special."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<end>", "<mark>"])
    tokenizer.add_tokens(list(words))
    return tokenizer


TOKENIZER = byte_tokenizer("ab", "yes", "no")
TEXT = jfsm.Vocabulary.from_tokenizer(TOKENIZER, eos_ids=[256, 257])


@functools.cache
def tiny_llama():
    fields = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return random_model(
        {"model_type": "llama", "vocab_size": len(TEXT) + 2, **fields}, TEXT, jax.random.key(0)
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wrapped:
    """Shows only what the `Model` protocol requires."""

    inner: object
    # JAX 0.10 can mistake two registered classes with the same fields for each other.
    kind: str = dataclasses.field(default="", metadata={"static": True})
    vocabulary = property(lambda self: self.inner.vocabulary)

    def prefill(self, tokens, mask, max_len):
        return self.inner.prefill(tokens, mask, max_len)

    def step(self, token, cache):
        return self.inner.step(token, cache)
