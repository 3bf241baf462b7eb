"""What the tests of drafts, refilling and contexts share."""

import dataclasses
import functools
import pathlib

import jax
import numpy as np

import jfsm

MODELS = pathlib.Path(__file__).parents[2] / "models"


@functools.cache
def model(name):
    """`gemma3-text` has a layer with a window of 4 tokens, and `gpt2` has 128 learned positions."""
    return jfsm.load(MODELS / name)


def prompts_of(out):
    tokens, mask = jax.device_get((out.prompt_tokens, out.prompt_mask))
    return [tokens[row][mask[row]].tolist() for row in np.ndindex(out.lengths.shape)]


def assert_same(found, expected):
    """In all but the passes that they took, and how their prompts were given and padded."""
    assert prompts_of(found) == prompts_of(expected)
    ignored = dict.fromkeys(["steps", "context", "prompt_tokens", "prompt_mask", "_sampled_with"])
    found, expected = (dataclasses.replace(each, **ignored) for each in (found, expected))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, strict=True), found, expected)
